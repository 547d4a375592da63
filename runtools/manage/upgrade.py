"""rl-runs --upgrade: handing the runs of an earlier release to today's scripts."""

import json
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from runtools.cli import ToolError, as_word
from runtools.files import load_tensors, write_whole
from runtools.folders import holding, read_json
from runtools.manage import format1
from runtools.manage.stored import StoredRun
from runtools.sweep import find_script
from runtools.sweep.jobs import ask

RELEASED_SCRIPTS = {  # the digests of their unedited texts, in format 1
    "spo": ["e129245c", "6bbd7841", "c9b20eb0"],
    "ppo": ["044f647a", "64f47834", "20c24b39"],
    "sac": ["2669f89a", "1e604627", "66d01875"],
    "td3": ["91a901ff", "496a39b5", "79d3d935"],
    "ars": ["945312dd", "33127e41", "4601d9b3"],
}


def why_not(run: StoredRun) -> str:
    """Why a run of format 1 stays as it is, if it does."""
    digests = RELEASED_SCRIPTS.get(run.config["algorithm"], [])
    if run.config["script"] not in [f"script-{digest}.py" for digest in digests]:
        return "its script was edited, and rl-runs --resume finishes it with that copy"
    if run.state == "running":
        return "it is running"
    if not any((run.folder / name).exists() for name in ("checkpoint.pt", "checkpoint.format1.pt")):
        return "it has no checkpoint, and needs no upgrade"
    return ""


def convert_checkpoint(run: StoredRun) -> None:
    """After a stop at any point, it can be called again."""
    current, original = run.folder / "checkpoint.pt", run.folder / "checkpoint.format1.pt"
    source = current if current.exists() else original
    try:
        old = load_tensors(source)
        if old["format"] > 1:
            return
        new = format1.convert(old, run.config["args"])
    except Exception as error:
        raise ToolError(f"{source} is cut off, damaged or not a checkpoint") from error
    converted = run.folder / "checkpoint.format2.pt"
    write_whole(converted, lambda file: torch.save(new, file))
    source.replace(original)
    converted.replace(current)


def convert_folder(run: StoredRun, script: Path, answer: dict[str, Any]) -> None:
    """Its name and hash stay, so that it stays beside its other seeds."""
    folder, old = run.folder, run.config
    config = {"typed": [], "env": {"folder": "", "files": {}}} | old
    config |= {"format": 2, "script": answer["script"], "upgraded_from": old["script"]}
    config |= {"args": answer["args"] | old["args"], "definition": answer["definition"]}
    config |= {"earlier": [], "mujoco_versions": [old["versions"]["mujoco"]]}
    with holding(folder):
        if read_json(folder / "config.json").get("format") != 1:  # another upgrade came first
            return
        convert_checkpoint(run)
        shutil.copyfile(folder / "config.json", folder / "config.format1.json")
        write_whole(folder / answer["script"], lambda file: file.write(script.read_bytes()))
        text = json.dumps(config, indent=2) + "\n"
        write_whole(folder / "config.json", lambda file: file.write(text.encode()))  # last


def is_untouched_upgrade(run: StoredRun) -> bool:
    """Whether it was upgraded, and has made no step since."""
    names = "config.format1.json", "checkpoint.format1.pt", "checkpoint.pt"
    if "upgraded_from" not in run.config or not all((run.folder / x).exists() for x in names):
        return False
    before, now = (load_tensors(run.folder / name)["progress"]["steps"] for name in names[1:])
    return before == now


def bring_back(run: StoredRun) -> None:
    """Undo an upgrade. After a stop at any point, it can be called again."""
    with holding(run.folder):
        checkpoint = run.folder / "checkpoint.format1.pt"
        write_whole(run.folder / "checkpoint.pt", lambda file: file.write(checkpoint.read_bytes()))
        (run.folder / "config.format1.json").replace(run.folder / "config.json")
        checkpoint.unlink()


def question(run: StoredRun) -> list[str]:
    """The flags from which today's script tells the run's definition, with its env as it was."""
    if run.config["args"]["init_from"] and not (run.folder / "init_from.pt").exists():
        with suppress(OSError):  # the first release kept no copy; a resume needs only the shapes
            shutil.copyfile(run.folder / "policy.pt", run.folder / "init_from.pt")
    folder = run.folder.resolve()
    return ["--resume", f"--run_dir={folder}", f"--env_kwargs={as_word(run.env_kwargs())}"]


def settle(run: StoredRun, script: Path, answer: dict[str, Any]) -> None:
    """Give the run to today's script if that takes it, and else to its own."""
    refusal = answer.get("refusal")
    advice = f"today's script refuses it ({refusal}), and rl-runs --resume runs its own copy"
    if run.config["format"] > 1:
        if refusal and is_untouched_upgrade(run):
            bring_back(run)
            print(f"Brought back {run.folder}: {advice}.")
    elif "error" in answer:
        raise ToolError(answer["error"])
    elif refusal:
        print(f"Left {run.folder}: {advice}.")
    else:
        convert_folder(run, script, answer)
        print(f"Upgraded {run.folder}")


def upgrade_all(runs: list[StoredRun]) -> list[str]:
    """It returns a line for each run that failed."""
    alike, failures = defaultdict(list), []
    for run in runs:
        is_old = run.config.get("format") == 1 and "hash" in run.config
        may_be_stranded = "upgraded_from" in run.config and run.state in ("stopped", "finished")
        if is_old and (cause := why_not(run)):
            print(f"Left {run.folder}: {cause}.")
        elif is_old or may_be_stranded:
            alike[run.config["algorithm"], run.working_folder(), run.modules()].append(run)
    for (algorithm, cwd, modules), group in alike.items():
        script = find_script(algorithm, installed=True)
        answers = ask(script, [question(run) for run in group], cwd, modules, try_them=True)
        for run, answer in zip(group, answers, strict=True):
            try:
                settle(run, script, answer)
            except ToolError as error:
                failures.append(f"{run.folder} was not upgraded: {error}")
    return failures
