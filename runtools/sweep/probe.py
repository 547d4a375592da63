"""Asks a script where its runs will be. It runs in a process of its own: probe.py SCRIPT FILE

FILE holds a JSON list of command lines, and is given an answer for each.
"""

import dataclasses
import json
import runpy
import sys
from pathlib import Path
from typing import Any


def describe(names: dict[str, Any], flags: list[str]) -> dict[str, Any]:
    args = names["parse_args"](flags)
    answer = {"folder": str(names["run_folder"](args)), "args": dataclasses.asdict(args)}
    if "Definition" in names:  # which a script of format 1 lacks
        definition = names["Definition"](args)
        answer["files"] = {place: str(file) for place, file in definition.files.items()}
        answer["definition"] = definition.hash
        answer["script"] = f"script-{names['digest'](names['SCRIPT'])}.py"
    return answer


def main() -> None:
    script, file = Path(sys.argv[1]), Path(sys.argv[2])
    sys.path[0] = str(script.parent)  # as when the script itself is run
    names = runpy.run_path(str(script))
    has_workers = "num_workers" in {each.name for each in dataclasses.fields(names["Args"])}
    answers = []
    for flags in json.loads(file.read_bytes()):
        try:
            answer = describe(names, flags)
        except (names["RunError"], SystemExit) as error:
            answer = {"error": str(error)}
        answers.append(answer | {"has_workers": has_workers})
    file.write_text(json.dumps(answers))


if __name__ == "__main__":
    main()
