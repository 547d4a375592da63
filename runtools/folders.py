"""What a run folder says of its run, read quickly and without torch."""

import json
import os
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from runtools.cli import ToolError
from runtools.events import last_step

SEARCH_FILE = "search.json"  # in the trials folder of rl-tune


def walk(roots: Sequence[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, with the names of its files. Links are followed, also those that loop.

    The trials of a search are left out, unless their folder is a root.
    """
    seen = set()
    for root in roots:
        if not root.is_dir():
            raise ToolError(f"{root} is not a folder")
        for folder, inner, files in os.walk(root, followlinks=True):
            place = os.path.realpath(folder)
            inner.sort(key=lambda name: (os.path.islink(Path(folder, name)), name))
            is_search = SEARCH_FILE in files and Path(folder).name == "trials"
            if place in seen or (is_search and Path(folder) != root):
                inner.clear()
            else:
                seen.add(place)
                yield Path(folder), files


def read_json(file: Path) -> dict[str, Any]:
    """Empty for a file that is missing, damaged or no JSON object."""
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(file.read_bytes()), dict):
            return content
    return {}


def steps_done(folder: Path) -> int:
    """As far as its curves go. A resume goes back to the last checkpoint."""
    files = sorted(folder.glob("events.out.tfevents.*"), reverse=True)
    return next(filter(None, map(last_step, files)), 0)


def experiments(folder: Path) -> list[dict[str, Any]]:
    """The config of each experiment that a run has been, oldest first, with its `result`."""
    config, result = read_json(folder / "config.json"), read_json(folder / "result.json")
    earlier = config.get("earlier", [])
    is_own = result and result not in [each["result"] for each in earlier]
    return [*earlier, config | {"result": result if is_own else None}]


def can_lock(file: Path, mode: str) -> bool:
    try:
        address = f"{file.resolve().as_uri()}?mode={mode}"
        with closing(sqlite3.connect(address, timeout=0, uri=True)) as lock:
            lock.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        return "is locked" not in str(error)
    return True


def has_locks(folder: Path) -> bool:
    """Some clusters' file systems lock no file at all."""
    with suppress(OSError), tempfile.TemporaryDirectory(dir=folder) as scratch:
        return can_lock(Path(scratch, ".lock"), "rwc")
    return True


def is_running(folder: Path) -> bool:
    """A script holds SQLite's lock on a file. Where no file can be locked, nothing tells."""
    return not can_lock(folder / ".lock", "ro") and has_locks(folder)


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Keep other commands out of a folder, as a script does."""
    folder.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(folder / ".lock", timeout=0.2)) as lock:
        try:
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            if has_locks(folder):
                raise ToolError(f"another command is at work in {folder}") from error
        yield
