"""What a search is, checked with its script before any run starts."""

import argparse
import re
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from runtools.cli import ToolError, as_word, plain_flag
from runtools.sweep import find_script
from runtools.sweep.jobs import Job, ask, take_snapshots
from runtools.tune.space import SCHEDULE, Axis, ends_of, make_axis

EVALUATIONS = 8  # in a run, unless --eval_every is given
RETURN = "eval/episodic_return"
OURS = ["env_id", "seed", "run_dir", "overwrite"]
NO_SETTINGS = "total_time_steps total_timesteps eval_every eval_episodes exp_name".split()


def by_name(words: list[str]) -> dict[str, list[str]]:
    """Each flag with its values."""
    flags: dict[str, list[str]] = {}
    name = ""
    for word in map(plain_flag, words):
        if word.startswith("--"):
            name = word[2:].partition("=")[0].removeprefix("no_")
        flags.setdefault(name, []).append(word)
    return flags


@dataclass
class Plan:
    axes: list[Axis]
    start: dict[str, Any]  # what the searched flags are without a search
    given: dict[str, list[str]]  # the flags after --
    tasks: dict[str, Job]  # a model of each task's runs
    eval_every: int
    identity: dict[str, Any]  # what must not change while the search is under way
    tag: str  # the curve whose last value is to be high

    @property
    def measure(self) -> str:
        return "Evaluation returns" if self.tag == RETURN else self.tag

    def flags_for(self, task: str, settings: dict[str, Any]) -> list[str]:
        """The start is what the user gave, since a script's defaults may depend on the task."""
        flags = dict(self.given)
        if settings is not self.start:
            flags |= {name: [f"--{name}={as_word(value)}"] for name, value in settings.items()}
        return [f"--env_id={task}", *(word for words in flags.values() for word in words)]

    def job(self, task: str, settings: dict[str, Any], seed: int, place: Path) -> Job:
        model = self.tasks[task]
        if model.snapshot and (lost := model.snapshot.changed() - model.snapshot.copied):
            raise ToolError(f"{min(lost)} has changed since the search started")
        folder = place.resolve() / re.sub(r"[^\w.-]+", "_", task) / f"seed_{seed}"
        flags = [f"--eval_every={self.eval_every}", f"--seed={seed}", f"--run_dir={folder}"]
        flags += self.flags_for(task, settings)
        return replace(model, flags=flags, folder=folder, log=folder.with_suffix(".log"))

    def take_snapshots(self, folder: Path) -> None:
        take_snapshots(list(self.tasks.values()), folder)


def make_plan(args: argparse.Namespace) -> Plan:
    script, given, searched = find_script(args.script), by_name(args.flags), dict(args.search)
    if len(searched) < len(args.search):
        raise ToolError("--search names a flag twice")
    if wrong := [name for name in given if name in OURS]:
        raise ToolError(f"--{wrong[0]} cannot go after --: rl-tune gives it to each run")
    if wrong := [name for name in searched if name in OURS + NO_SETTINGS]:
        raise ToolError(f"--search {wrong[0]}: all trials share it, or rl-tune sets it")
    if "env_kwargs" in searched and args.tag in (RETURN, "charts/episodic_return"):
        raise ToolError(
            "--search env_kwargs: returns of different tasks do not compare. Aim at what they all "
            "measure alike, as with --tag eval/success_rate"
        )

    commands = [[f"--env_id={task}", *args.flags] for task in args.env_id or []] or [args.flags]
    probes = [(name, x) for name, words in searched.items() for x in ends_of(words) or words]
    text = script.read_bytes()
    answers = ask(script, commands + [[*commands[0], f"--{name}={x}"] for name, x in probes])
    if not answers:
        raise ToolError(f"{script} lacks parse_args or run_folder, which our scripts have")
    if unknown := [name for name in searched if name not in answers[0]["kinds"]]:
        raise ToolError(f"--search {unknown[0]}: {script.name} has no such flag")
    if errors := [answer["error"] for answer in answers if "error" in answer]:
        raise ToolError(errors[0])
    for answer, name in product(answers, searched):
        if answer["kinds"][name] == SCHEDULE and len(answer["args"][name]) == 1:
            answer["args"][name] = answer["args"][name][0]

    starts = answers[: len(commands)]
    tried = list(zip(probes, answers[len(commands) :], strict=True))
    axes, settings = [], starts[0]["args"]
    for name, words in searched.items():
        values = [answer["args"][name] for (flag, _), answer in tried if flag == name]
        axes.append(make_axis(name, words, values, starts[0]["kinds"][name]))
    tasks = {}
    for answer in starts:
        job = Job(script, [], script.stem, Path(), text)
        job.take_answer(answer)
        tasks[answer["args"]["env_id"]] = job
    every = max(settings["total_time_steps"] // EVALUATIONS, 1)
    every = settings["eval_every"] if "eval_every" in given else every
    identity: dict[str, Any] = {
        "--search": {axis.name: [axis.is_range, *axis.values] for axis in axes},
        "--env_id": list(tasks),
        "--seed": args.seed,
        "--eval_every or --eval_episodes": [every, settings["eval_episodes"]],
        "script, env or flag": [Path(answer["folder"]).parent.name for answer in starts],
    }
    identity["--tag"] = None if args.tag == RETURN else args.tag  # as a search without one has it
    start = {name: settings[name] for name in searched}
    return Plan(axes, start, given, tasks, every, identity, args.tag)
