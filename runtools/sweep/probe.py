"""Asks a script where its runs will be. It runs in a process of its own: probe.py SCRIPT FILE

FILE holds a JSON list of command lines, and is given an answer for each. With --try after it,
the script also sets each run up, and says why it would refuse it.
"""

import dataclasses
import json
import runpy
import sys
from pathlib import Path
from typing import Any


def answer(names: dict[str, Any], flags: list[str], try_it: bool = False) -> dict[str, Any]:
    """`names` are those that the script defines."""
    kinds = {setting.name: str(setting.type) for setting in dataclasses.fields(names["Args"])}
    found: dict[str, Any] = {"has_workers": "num_workers" in kinds, "kinds": kinds}
    try:
        args = names["parse_args"](flags)
        found |= {"folder": str(names["run_folder"](args)), "args": dataclasses.asdict(args)}
    except (names["RunError"], SystemExit) as error:
        return found | {"error": str(error)}
    if "Definition" in names:  # which a script of format 1 lacks
        definition = names["Definition"](args)
        found["files"] = {place: str(file) for place, file in definition.files.items()}
        found["definition"] = definition.hash
        found["script"] = f"script-{names['digest'](names['SCRIPT'])}.py"
    if try_it:
        found["refusal"] = refusal(names, flags + ["--num_workers=0"] * found["has_workers"])
    return found


class SetUp(Exception):
    """The run would now take its folder."""


def refusal(names: dict[str, Any], flags: list[str]) -> str:
    def stop(*arguments: object, **parts: object) -> None:
        raise SetUp

    names["Run"].start = stop
    try:
        names["train"](names["parse_args"]([*flags, "--no_cuda"]))
    except names["RunError"] as error:
        return str(error)
    except SetUp:
        pass
    return ""


def main() -> None:
    script, file = Path(sys.argv[1]), Path(sys.argv[2])
    sys.path[0] = str(script.parent)  # as when the script itself is run
    names = runpy.run_path(str(script))
    commands = json.loads(file.read_bytes())
    file.write_text(json.dumps([answer(names, flags, "--try" in sys.argv) for flags in commands]))


if __name__ == "__main__":
    main()
