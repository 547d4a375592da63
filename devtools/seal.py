"""Record in each script the digest of its text, by which it tells whether a user has edited it.

python -m devtools.seal
"""

import hashlib
import re
from pathlib import Path

from devtools.sync import SCRIPTS

SEAL = re.compile(r'(?m)(?<=^SEAL = ")\w*(?=")')


def sealed(source: str) -> str:
    blank = SEAL.sub("", source)
    return SEAL.sub(hashlib.sha256(blank.encode()).hexdigest()[:16], source)


def main() -> None:
    for script in map(Path, SCRIPTS):
        script.write_text(sealed(script.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
