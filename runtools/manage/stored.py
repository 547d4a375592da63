"""Finding stored runs, and the command that goes on with one as it was started."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtools.cli import ToolError, as_word
from runtools.folders import experiments, is_running, read_json, walk
from runtools.own_files import OwnFiles
from runtools.sweep.jobs import Job


@dataclass
class StoredRun:
    folder: Path
    config: dict[str, Any]
    result: dict[str, Any]
    state: str

    def job(self, logs: Path) -> Job:
        folder, config, args = self.folder.resolve(), self.config, self.config["args"]
        script = folder / Path(config["script"]).name
        if not script.is_file():
            raise ToolError(f"{folder} has lost its {script.name}: resume it with a script")
        name = f"{config['name']},seed={args['seed']}"
        job = Job.create(script, script.read_bytes(), self.flags(), name, logs)
        job.folder, job.budget = folder, args["total_time_steps"]
        job.has_workers = "num_workers" in args
        job.working_folder, job.modules = self.working_folder(), self.modules()
        return job

    def flags(self) -> list[str]:
        # The first release's scripts do not read their flags from the folder. A count of threads
        # that was given is kept, since it changes the rounding.
        args = self.config["args"]
        names = ["torch_threads"] if "typed" in self.config else args
        stored = {name: args[name] for name in names if name not in ("resume", "overwrite")}
        if self.config["format"] > 1 and self.own_files().originals:
            stored["env_kwargs"] = self.env_kwargs()
        stored["run_dir"] = str(self.folder.resolve())
        return [f"--{name}={as_word(x)}" for name, x in stored.items() if x not in (None, "", [])]

    def own_files(self) -> OwnFiles:
        return OwnFiles(self.folder.resolve(), self.config.get("env", {}))

    def env_kwargs(self) -> dict[str, Any]:
        return self.own_files().with_models(self.config["args"]["env_kwargs"])

    def modules(self) -> Path | None:
        """The copies, where the originals have changed. Those may have other files beside them."""
        own = self.own_files()
        if own.modules_are_copied() and not own.modules_are_unchanged():
            return own.copies
        return next(iter(own.homes()), None)

    def working_folder(self) -> Path:
        folder = self.folder.resolve()
        usual = folder.parents[3] if folder.match("runs/*/*/seed_*") else Path.cwd()
        stored = Path(self.config.get("cwd", usual))
        return stored if stored.is_dir() else usual


def find_runs(roots: Sequence[Path]) -> list[StoredRun]:
    runs = []
    for folder, files in walk(roots):
        if "config.json" not in files or folder.name.startswith("set_aside_"):
            continue
        config = experiments(folder)[-1]
        result = config.pop("result") or {}
        if "hash" not in config and ".lock" not in files:  # another program's
            continue
        if "hash" not in config or (
            "result.json" in files and not read_json(folder / "result.json")
        ):
            state = "damaged"
        elif result:
            state = "finished"
        else:
            state = "running" if is_running(folder) else "stopped"
        runs.append(StoredRun(folder, config, result, state))
    if not runs:
        raise ToolError(f"there is no run in {', '.join(map(str, roots))}")
    return runs
