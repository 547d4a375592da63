"""Seal each script, and bring the variants' diffs up to date with them: python -m devtools.seal

To change a variant or to add one, write it with rl-new, edit it, and record it:

    python -m devtools.seal tqc.py sac.py
"""

import difflib
import subprocess
import sys
import tempfile
from pathlib import Path

from devtools.sync import SCRIPTS
from runtools.new.text import VARIANTS, base_of, sealed, unsealed

FOLDER = Path("runtools/new/variants")


def record(name: str, text: str, script: Path) -> None:
    before, after = (unsealed(x).splitlines(True) for x in (script.read_text("utf-8"), text))
    lines = difflib.unified_diff(before, after, script.name, f"{name}.py")
    (FOLDER / f"{name}.diff").write_text("".join(lines), encoding="utf-8")


def refresh(name: str) -> None:
    """GNU patch finds the hunks where lines have moved, or those around them have changed."""
    script = Path(base_of(name))
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, script.name)
        copy.write_text(unsealed(script.read_text("utf-8")), encoding="utf-8")
        command = ["patch", "--force", "--silent", "--fuzz=2", copy, FOLDER / f"{name}.diff"]
        if subprocess.run(list(map(str, command))).returncode:
            sys.exit(f"error: {script} has changed lines that {name} changes: mend its diff")
        record(name, copy.read_text("utf-8"), script)


def main() -> None:
    if sys.argv[1:]:
        variant, script = map(Path, sys.argv[1:])
        record(variant.stem, variant.read_text("utf-8"), script)
        return
    for script in map(Path, SCRIPTS):
        script.write_text(sealed(script.read_text("utf-8")), encoding="utf-8")
    for name in VARIANTS:
        refresh(name)


if __name__ == "__main__":
    main()
