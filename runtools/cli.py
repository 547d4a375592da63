"""What the commands share: flags, and mistakes told in one line."""

import argparse
import importlib
import json
import math
import re
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn


class ToolError(Exception):
    """A mistake or a failure that one line explains."""


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str | None) -> None:
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(name, description=description, formatter_class=layout, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ToolError(f"{message} (see --help)")

    def read(self, argv: Sequence[str]) -> argparse.Namespace:
        return self.parse_intermixed_args([plain_flag(str(word)) for word in argv])


def plain_flag(word: str) -> str:
    """--Env-id=A-b is --env_id=A-b."""
    return re.sub(r"(?<=^--)[\w-]+", lambda match: match[0].lower().replace("-", "_"), word)


def as_word(value: Any) -> str:
    """A setting from a JSON file, as a script's flag takes it."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    return json.dumps(value) if isinstance(value, dict) else str(value)


def whole_number(low: int, high: float = 1e9) -> Callable[[str], int]:
    def number(text: str) -> int:
        value = float(text)
        if not (low <= value <= high and value == math.floor(value)):
            raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high:g}")
        return int(value)

    return number


def need(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ToolError(
            f'{module} is missing: in the checkout, pip install ".[{extra}]"'
        ) from error


def run_command(command: Callable[[Sequence[str]], Any]) -> None:
    try:
        command(sys.argv[1:])
    except (ToolError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:  # a shell loop stops only if its command dies of the signal
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
