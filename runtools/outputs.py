"""Writing into an --out folder, which may also hold the user's own files."""

import json
import shutil
from collections.abc import Collection
from pathlib import Path

from runtools.cli import ToolError
from runtools.files import checksum
from runtools.folders import read_json


class OutFolder:
    """A hidden file lists what the command wrote there. A file that was edited is the user's."""

    def __init__(self, folder: Path, command: str) -> None:
        self.folder, self.record = folder, folder / f".{command}.json"
        self.ours = set[str]()
        for name, sums in read_json(self.record).items():
            file = folder / Path(name).name
            if file.is_file() and checksum(file) in sums:
                self.ours.add(file.name)

    def check(self, names: Collection[str]) -> None:
        for name in sorted(set(names) - self.ours):
            if (self.folder / name).exists() or (self.folder / name).is_symlink():
                raise ToolError(
                    f"{self.folder / name} is not as this command wrote it, and would be replaced: "
                    "move it, or choose another --out"
                )

    def fill_from(self, source: Path) -> None:
        """Its files take the place of all our earlier ones, which would pass for new."""
        new = {file.name: [checksum(file)] for file in source.iterdir()}
        self.check(new)
        self.folder.mkdir(parents=True, exist_ok=True)
        both = {name: [checksum(self.folder / name), *new.get(name, [])] for name in self.ours}
        self.record.write_text(json.dumps(new | both))  # so that a stop half-way orphans none
        for name in self.ours:
            (self.folder / name).unlink()
        for name in new:
            shutil.move(source / name, self.folder / name)
        self.record.write_text(json.dumps(new))
        self.ours = set(new)
