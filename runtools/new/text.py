"""The text of a script or of a variant, which is kept as its difference from a script."""

import hashlib
import re
from pathlib import Path

import whatthepatch
from whatthepatch.exceptions import HunkApplyException

from runtools.cli import ToolError
from runtools.sweep import find_script

VARIANTS = {file.stem: file for file in sorted(Path(__file__).parent.glob("variants/*.diff"))}
SEAL = re.compile(r'(?m)(?<=^SEAL = ")\w*(?=")')


def unsealed(source: str) -> str:
    return SEAL.sub("", source)


def sealed(source: str) -> str:
    """With the digest by which a script tells whether a user has edited it."""
    return SEAL.sub(hashlib.sha256(unsealed(source).encode()).hexdigest()[:16], source)


def read_diff(name: str) -> str:
    return VARIANTS[name].read_text("utf-8")


def base_of(name: str) -> str:
    """The file name of the script that a variant changes."""
    return read_diff(name).split()[1]


def summary_of(name: str) -> str:
    """The first line of its docstring."""
    return read_diff(name).partition('\n+"""')[2].partition("\n")[0]


def text_of(name: str) -> str:
    script = find_script(base_of(name) if name in VARIANTS else name, installed=True)
    source = script.read_text("utf-8")
    if name not in VARIANTS:
        return source
    (diff,) = whatthepatch.parse_patch(read_diff(name))
    try:
        text = "\n".join(whatthepatch.apply_diff(diff, unsealed(source))) + "\n"
    except HunkApplyException as error:
        raise ToolError(f"{name} is made from {script}, which has been edited") from error
    return sealed(text) if sealed(source) == source else text
