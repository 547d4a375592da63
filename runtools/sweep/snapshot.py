"""The text that a sweep started with, for the runs that start after an edit."""

import hashlib
from pathlib import Path

from runtools import secrets
from runtools.files import checksum


class Snapshot:
    """Copies of a script and of its env's modules. Of models and configs, only checksums."""

    def __init__(self, script: Path, text: bytes, env_files: dict[str, Path], logs: Path) -> None:
        modules = {place: file for place, file in env_files.items() if place.endswith(".py")}
        if any(map(secrets.is_in_file, modules.values())):  # a part of a package is of no use
            modules = {}
        texts = {place: file.read_bytes() for place, file in modules.items()} | {script.name: text}
        self.sums = {file: checksum(file) for file in env_files.values()}
        self.sums[script] = hashlib.sha256(text).hexdigest()
        self.copied = {script, *modules.values()}
        name = hashlib.sha256(repr(sorted(texts.items())).encode()).hexdigest()[:8]
        self.script = logs.resolve() / "sources" / name / script.name
        for place, content in texts.items():
            copy = self.script.parent / place
            if not copy.is_file() or copy.read_bytes() != content:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)

    def changed(self) -> set[Path]:
        return {file for file, before in self.sums.items() if checksum(file) != before}
