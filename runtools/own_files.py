"""A user's env files: where they were when a run started, and their copies in its folder."""

import filecmp
import importlib.util
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from runtools.cli import ToolError

USE_SCRIPT = "add --use_script (in Python, use_script=True), which runs the run folder's own code"
FILE_NAME = re.compile(r'"[^"]*\.(?:xml|mjcf|urdf|yaml|yml|toml)"', re.IGNORECASE)  # as in scripts


class OwnFiles:
    """`record` is the `env` of config.json or of a policy file."""

    def __init__(self, run: Path, record: dict[str, Any]) -> None:
        self.run = run
        self.copies = run / Path(record.get("folder", "")).name
        self.originals = {place: Path(file) for place, file in record.get("files", {}).items()}
        self.modules = [place for place in self.originals if place.endswith(".py")]

    def are_unchanged(self, places: list[str]) -> bool:
        pairs = [(self.originals[place], self.copies / place) for place in places]
        return all(a.is_file() and b.is_file() and filecmp.cmp(a, b, False) for a, b in pairs)

    def modules_are_unchanged(self) -> bool:
        return self.are_unchanged(self.modules)

    def modules_are_copied(self) -> bool:
        """One that holds a secret is not, and then the originals must serve."""
        return all((self.copies / place).is_file() for place in self.modules)

    def find_file(self, *folders: str) -> str | None:
        """The first file of a folder of copies: the original, unless that or a part has changed."""
        places = [place for place in self.originals if place.partition("/")[0] in folders]
        if not places:
            return None
        original, copy = self.originals[places[0]], self.copies / places[0]
        best = copy if copy.is_file() and not self.are_unchanged(places) else original
        return str(best.absolute()) if best.is_file() else None

    def with_models(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The env's arguments, with each model as it was in the run."""
        moved = {}
        for number, name in enumerate(FILE_NAME.findall(json.dumps(kwargs, sort_keys=True))):
            if file := self.find_file(f"model-{number}", f"config-{number}"):
                moved[name] = json.dumps(file)
        text = FILE_NAME.sub(lambda name: moved.get(name[0], name[0]), json.dumps(kwargs))
        # Format 1 names a folder of copies after its argument.
        return {key: self.find_file(f"{key}.files") or x for key, x in json.loads(text).items()}

    def homes(self) -> list[Path]:
        """The folders from which the modules that are still there were imported."""
        files = [(place, self.originals[place]) for place in self.modules]
        return [file.parents[place.count("/")] for place, file in files if file.is_file()]

    def find_module(self, env_id: str) -> None:
        """Let Python look where the modules were, which must not be inside the run folder."""
        name = env_id.rpartition(":")[0].partition(".")[0]
        if not any(re.match(rf"{re.escape(name)}(\.py$|/)", place) for place in self.originals):
            return
        look_in(os.getcwd())
        for home in self.homes():
            is_inside = home.resolve().is_relative_to(self.run.resolve())
            if not (is_inside and (self.run / "config.json").exists()):
                look_in(str(home))
        if not importlib.util.find_spec(name):
            advice = f", but the run has a copy: {USE_SCRIPT}" if self.modules_are_copied() else ""
            raise ToolError(f"the module {name} is gone{advice}")


def run_folder_of(file: Path) -> Path:
    return file.parent.parent if file.parent.name == "policies" else file.parent


def look_in(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
