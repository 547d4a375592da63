"""Which settings won the confirmation, and whether that is more than luck."""

from typing import NamedTuple

import numpy as np

from runtools.report.stats import Estimate, student
from runtools.tune.trials import Trial


class Verdict(NamedTuple):
    winner: Trial
    is_clear: bool
    gain: Estimate | None  # over the start; with several tasks, in standard deviations of the runs


def difference(ours: np.ndarray, theirs: np.ndarray, rivals: int) -> Estimate:
    """Welch's interval, widened since the best of several rivals has had some luck (Bonferroni)."""
    count, variances = len(ours), np.array([ours.var(ddof=1), theirs.var(ddof=1)]) + 1e-100
    freedom = (count - 1) * variances.sum() ** 2 / np.square(variances).sum()
    error = (variances.sum() / count) ** 0.5
    return student(ours.mean() - theirs.mean(), error, freedom, 0.05 / rivals)


def returns_of(trial: Trial, tasks: int) -> np.ndarray:
    """[seeds, tasks]"""
    return np.reshape([run.score for run in trial.runs], (-1, tasks))


def judge(candidates: list[Trial], tasks: int) -> Verdict:
    """The first is the start. Settings with a failed run cannot win. The start wins a tie."""
    start, whole = candidates[0], [x for x in candidates if x.state == "finished"]
    if not whole:
        return Verdict(start, False, None)
    returns = np.array([returns_of(trial, tasks) for trial in whole])
    if tasks > 1:
        spread = returns.std((0, 1))
        returns = returns / np.where(spread > 0, spread, 1)
    scores = returns.mean(2)
    best = scores.mean(1).argmax()
    if whole[best] is start or start.state == "failed":  # which leaves no gain to measure
        return Verdict(whole[best], False, None)
    gain = difference(scores[best], scores[0], len(candidates) - 1)
    return Verdict(whole[best], gain.interval is not None and bool(gain.interval[0] > 0), gain)
