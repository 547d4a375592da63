"""What the sweep's runner is given: first the search's runs, then the confirmation's."""

import argparse
import math
import shutil
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

from runtools.cli import ToolError
from runtools.events import EventFiles
from runtools.folders import is_running, read_json, steps_done
from runtools.sweep.jobs import Job
from runtools.tune.plan import RETURN, Plan
from runtools.tune.space import RANDOM_TRIALS, suggest
from runtools.tune.trials import MACHINE_FAULT, Record, Run, Trial, is_hopeless, rank

MOST_TRIALS, MOST_SEEDS = 1000, 100
MOST_TRIES = 3  # of a run that the machine fails, in one command
MOST_FAILURES = 10  # from the start, and all with one message: the settings are not the cause


def first_seed(args: argparse.Namespace) -> int:
    """Of the confirmation. The trials' seeds come after its."""
    return 10_000 * args.seed


def read_evaluations(folder: Path, tag: str) -> list[list[float]]:
    return EventFiles(folder).curve(tag)[:, [0, 2]].tolist()


class TrialQueue:
    """Runs the open runs of some trials to their ends."""

    def __init__(self, plan: Plan, record: Record, trials: list[Trial]) -> None:
        self.plan, self.record, self.trials = plan, record, trials
        self.active: dict[Path, tuple[Trial, Run, Path]] = {}  # by their logs
        self.clock = time.monotonic()
        self.tries = Counter[Path]()
        self.fault = ""  # of the machine, which has failed a run at each try

    def take(self) -> Job | None:
        if self.fault:
            return None
        started = [run for _, run, _ in self.active.values()]
        for trial in self.trials:
            for run in trial.runs:
                if trial.state == run.state == "open" and not any(run is x for x in started):
                    return self.prepare(trial, run)
        return None

    def prepare(self, trial: Trial, run: Run) -> Job:
        job = self.plan.job(run.task, trial.settings, run.seed, self.record.folder / trial.name)
        folder = job.log.with_suffix("")
        while is_running(folder):  # a killed search's run, which is still saving
            time.sleep(0.2)
        if folder.exists() and not (job.finished() or (folder / "checkpoint.pt").exists()):
            shutil.rmtree(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        self.active[job.log] = trial, run, folder
        return job

    def watch(self, running: list[Job]) -> list[Job]:
        before, self.clock = self.clock, time.monotonic()
        self.record.seconds += self.clock - before
        for _, run, _ in self.active.values():
            run.seconds += self.clock - before
        return []

    def note_end(self, job: Job, status: int) -> None:
        trial, run, folder = self.active.pop(job.log)
        name = f"{trial.name}, {run.task}, seed {run.seed}"
        if job.finished():
            self.read_result(run, folder)
        elif run.state == "open":
            signal = -status if status < 0 else status - 128  # after which a script saves first
            error = f"killed by signal {signal}" if signal > 0 else job.last_line()
            if MACHINE_FAULT.search(error) or shutil.disk_usage(job.log.parent).free < 2**20:
                self.tries[folder] += 1
                if self.tries[folder] == MOST_TRIES:
                    self.fault = f"{name}: {error}"
                print(f"{name}: {error}, which is no fault of its settings", flush=True)
                return
            run.state, run.error = "failed", error
        if run.state != "failed" and not math.isfinite(run.score):
            run.state, run.error = "failed", f"its score is {run.score}"
        self.record.save()
        for file in folder.glob("checkpoint.pt*"):  # SAC's and TD3's hold a replay buffer
            file.unlink()
        outcome = run.error or f"score {run.score:,.4g} at step {run.evaluations[-1][0]:,.0f}"
        print(f"{name}: {run.state}, {outcome}", flush=True)

    def read_result(self, run: Run, folder: Path) -> None:
        run.state, run.evaluations = "finished", read_evaluations(folder, self.plan.tag)
        if self.plan.tag == RETURN:  # in full: a curve holds float32
            result = read_json(folder / "result.json")
            run.evaluations[-1:] = [[result["steps"], result["eval_return"]]]
        elif not run.evaluations:
            run.state, run.error = "failed", f"it has logged no {self.plan.tag}"

    def check_all_ended(self) -> None:
        if self.fault:
            raise ToolError(
                f"the machine has failed a run {MOST_TRIES} times ({self.fault}), so there is no "
                "verdict yet: make room, and type the command again"
            )


class SearchQueue(TrialQueue):
    """Adds trials while the budget lasts, and stops the hopeless runs."""

    def __init__(self, plan: Plan, record: Record, args: argparse.Namespace, slots: int) -> None:
        super().__init__(plan, record, record.trials)
        self.args, self.slots = args, slots

    def take(self) -> Job | None:
        if (job := super().take()) or self.fault or not self.has_budget():
            return job
        under_way = sum(trial.state == "open" for trial in self.trials)
        if under_way >= max(RANDOM_TRIALS, len(self.trials) // 3):  # or none could learn from any
            return None
        seed, ranks = first_seed(self.args) + MOST_SEEDS + len(self.trials), rank(self.trials)
        tried = [(trial.settings, ranks.get(trial.name)) for trial in self.trials]
        settings = suggest(self.plan.axes, tried, seed)
        runs = [Run(task, seed) for task in self.plan.tasks]
        self.trials.append(Trial(f"trial_{len(self.trials) + 1}", settings, runs))
        self.record.save()
        return super().take()

    def has_budget(self) -> bool:
        """The confirmation gets the time that it should need, and at most half."""
        args, runs = self.args, [run for trial in self.trials for run in trial.runs]
        ended = [trial.state for trial in self.trials if trial.state != "open"]
        errors = {run.error for run in runs if run.error}
        if len(ended) >= MOST_FAILURES and set(ended) == {"failed"} and len(errors) == 1:
            return False
        if args.hours == math.inf or not runs:
            return len(self.trials) < args.trials
        usual = fmean([run.seconds for run in runs if run.state == "finished"] or [0])
        confirming = usual * (args.finalists + 1) * args.confirm_seeds * len(self.plan.tasks)
        allowed = 3600 * args.hours - min(confirming / self.slots, 1800 * args.hours)
        return len(self.trials) < args.trials and self.record.seconds < allowed

    def watch(self, running: list[Job]) -> list[Job]:
        super().watch(running)
        every, hopeless = self.plan.eval_every, []
        for job in running:
            _, run, folder = self.active[job.log]
            latest = run.evaluations[-1][0] if run.evaluations else 0
            if run.state == "open" and every and steps_done(folder) // every > latest // every:
                run.evaluations = read_evaluations(folder, self.plan.tag)
                others = [x for trial in self.trials for x in trial.runs if x is not run]
                if is_hopeless(run, others, every, job.budget):
                    run.state = "stopped"
                    hopeless.append(job)
        return hopeless
