"""Reading and writing the files that runs store."""

import hashlib
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from runtools.cli import ToolError


def checksum(file: Path) -> str:
    """Empty for a file that is not there."""
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else ""


def load_tensors(file: Path) -> Any:
    """What a .pt file holds. No code of the file's runs."""
    import torch  # only now: it takes seconds

    with zipfile.ZipFile(file) as archive:  # torch does not look at its checksums
        if archive.testzip():
            raise zipfile.BadZipFile
    return torch.load(file, map_location="cpu", weights_only=True)


def write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """The new file takes the place of the old one only once it is whole."""
    temporary = path.with_name(path.name + ".partial")
    try:
        with temporary.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save wraps the OSError
        temporary.unlink(missing_ok=True)
        raise ToolError(f"cannot write {path}: {error.__context__ or error}") from error
