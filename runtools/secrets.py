"""Keys, tokens and passwords, by the scripts' rule for them."""

import json
import re
from pathlib import Path
from typing import Any

SECRET = re.compile(  # in JSON or Python: text under a key that names one, or a URL's password
    r"(?:(?:api|access|secret|private)[_-]?key|token|secret|pass(?:word|wd|phrase)|credential|"
    r"""authorization)s?["']?\s*(?::\s*str\s*)?[:=]\s*\[?["']"""
    r"""(?![^"']*\.(?:json|toml|xml|ya?ml)["'])[^"']|://[^/\s:@]*:[^/\s@{]+@""",
    re.IGNORECASE,
)


def is_in_file(file: Path) -> bool:
    return SECRET.search(file.read_text("utf-8", errors="replace")) is not None


def without_secrets(value: Any, key: str = "") -> Any:
    """A JSON value, with the word hidden in the place of each."""
    if isinstance(value, dict):
        return {name: without_secrets(part, name) for name, part in value.items()}
    if isinstance(value, list):
        return [without_secrets(part, key) for part in value]
    return "hidden" if SECRET.search(json.dumps({key: value})) else value
