"""Write a self-contained script to train with and to edit: one of the five, or a variant of one.

rl-new
rl-new recurrent_ppo && python recurrent_ppo.py --env_id my_robot:Blind-v0
rl-new sac my_idea.py
rl-new tqc --diff
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from runtools.cli import Parser, ToolError, run_command
from runtools.new.text import VARIANTS, read_diff, summary_of, text_of
from runtools.sweep import MODULES


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser("rl-new", __doc__)
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help="without one, it lists what there is")
    add("file", nargs="?", metavar="FILE", type=Path, help="default: NAME.py")
    add("--diff", action="store_true", help="only print what a variant changes")
    return parser.read(argv)


def list_names() -> None:
    for name in MODULES:
        summary = text_of(name).partition('"""')[2].partition("\n")[0]
        print(f"{name:16}{summary}")
    for name in VARIANTS:
        print(f"{name:16}{summary_of(name)}")


def write(name: str, file: Path) -> None:
    text = text_of(name)
    try:
        with file.open("x", encoding="utf-8") as new_file:
            new_file.write(text)
    except FileExistsError as error:
        raise ToolError(f"{file} exists: name another FILE after {name}") from error
    print(f"Wrote {file}")


def new(argv: Sequence[str]) -> None:
    args = parse(argv)
    name = (args.name or "").lower().replace("-", "_").removesuffix(".py")
    if name and name not in [*VARIANTS, *MODULES, *MODULES.values()]:
        raise ToolError(f"{args.name} is none of {', '.join([*MODULES, *VARIANTS])}")
    if args.diff and name not in VARIANTS:
        raise ToolError(f"--diff needs one of the variants: {', '.join(VARIANTS)}")
    if args.diff:
        print(read_diff(name), end="")
    elif name:
        write(name, (args.file or Path(f"{name}.py")).expanduser())
    else:
        list_names()


def main() -> None:
    run_command(new)
