"""The settings to search: learning_rate=1e-4..1e-2 is a range, and gamma=0.98,0.99 a list."""

import math
import random
import re
from dataclasses import dataclass
from typing import Any

from runtools.cli import ToolError, need

SCHEDULE = "tuple[float, ...]"  # such as ARS's --step_size. A range is of constant ones
NUMBER_TYPES = {"<class 'int'>", "<class 'float'>", "int | None", "float | None", SCHEDULE}
RANDOM_TRIALS = 10  # before the sampler learns from the scores


@dataclass
class Axis:
    """One searched flag. `values` are a list's, or a range's two ends, as the script reads them."""

    name: str
    values: list[Any]
    is_range: bool

    @property
    def is_log(self) -> bool:
        return self.is_range and 0 < 10 * self.values[0] <= self.values[1] * (1 + 1e-9)

    def distribution(self) -> Any:
        """Optuna sees a list's value as its position."""
        kinds = need("optuna", "tune").distributions
        if not self.is_range:
            return kinds.CategoricalDistribution(range(len(self.values)))
        kind = kinds.IntDistribution if isinstance(self.values[0], int) else kinds.FloatDistribution
        return kind(*self.values, log=self.is_log)

    def position(self, value: Any) -> Any:
        return value if self.is_range else self.values.index(value)

    def value_at(self, position: Any) -> Any:
        """A range's value is rounded to what one would type."""
        if not self.is_range:
            return self.values[position]
        if isinstance(position, int):
            return position
        low, high = self.values
        scale = position if self.is_log else high - low
        return min(max(round(position, 2 - math.floor(math.log10(scale))), low), high)


def ends_of(words: list[str]) -> list[str]:
    """Of a range, and nothing for a list. A path may hold two dots too."""
    ends = re.fullmatch(r"([-+.\w]*?)\s*\.\.\s*([-+.\w]*)", words[0])
    return list(ends.groups()) if ends and len(words) == 1 else []


def make_axis(name: str, words: list[str], values: list[Any], kind: str) -> Axis:
    """`values` are what the script made of the words, and `kind` is the flag's type."""
    text = f"--search {name}={','.join(words)}"
    if not ends_of(words):
        distinct = [value for i, value in enumerate(values) if value not in values[:i]]
        if len(distinct) < 2:
            raise ToolError(f"{text} is one value: give a range LOW..HIGH, or a list A,B")
        return Axis(name, distinct, is_range=False)
    if kind not in NUMBER_TYPES or None in values:
        raise ToolError(f"{text}: only a single number has a range, so give a list A,B")
    if values[0] >= values[1]:
        raise ToolError(f"{text}: a range goes from its lower end to its higher one")
    return Axis(name, values, is_range=True)


def suggest(axes: list[Axis], tried: list[tuple[dict, float | None]], seed: int) -> dict[str, Any]:
    """From settings and their scores. One that is still running has None, and is kept clear of."""
    optuna = need("optuna", "tune")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {axis.name: axis.distribution() for axis in axes}
    is_random = len(tried) < RANDOM_TRIALS
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=RANDOM_TRIALS if is_random else 1,
        seed=seed,
        multivariate=True,
        constant_liar=True,
    )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for settings, score in tried:
        place = {axis.name: axis.position(settings[axis.name]) for axis in axes}
        state = optuna.trial.TrialState["RUNNING" if score is None else "COMPLETE"]
        trial = optuna.trial.create_trial(
            state=state, value=score, params=place, distributions=space
        )
        study.add_trial(trial)
    place = study.ask(space).params
    for axis in axes:
        if is_random and not axis.is_range:  # a list's values take turns, so that none is missed
            counts = [sum(x[axis.name] == value for x, _ in tried) for value in axis.values]
            rarest = [i for i, count in enumerate(counts) if count == min(counts)]
            place[axis.name] = random.Random(f"{seed} {axis.name}").choice(rarest)
    return {axis.name: axis.value_at(place[axis.name]) for axis in axes}
