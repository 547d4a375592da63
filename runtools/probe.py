"""Asks a script where its runs will be. It runs in a process of its own: probe.py SCRIPT FILE

FILE holds a JSON list of command lines, and is given an answer for each.
"""

import dataclasses
import json
import runpy
import sys
from contextlib import suppress
from pathlib import Path


def main() -> None:
    script, file = Path(sys.argv[1]), Path(sys.argv[2])
    sys.path[0] = str(script.parent)  # as when the script itself is run
    names = runpy.run_path(str(script))
    has_workers = "num_workers" in {each.name for each in dataclasses.fields(names["Args"])}
    answers = []
    for flags in json.loads(file.read_bytes()):
        answers.append({"has_workers": has_workers, "folder": "", "budget": 0})
        with suppress(names["RunError"], SystemExit):  # which the run itself will tell
            args = names["parse_args"](flags)
            answers[-1] |= {
                "folder": str(names["run_folder"](args)),
                "budget": args.total_time_steps,
            }
    file.write_text(json.dumps(answers))


if __name__ == "__main__":
    main()
