"""Draw the training curves of one run from its TensorBoard files.

python benchmarks/plot.py RUN_FOLDER picture.png
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    config = json.loads((args.run / "config.json").read_bytes())
    events = EventAccumulator(str(args.run), {"scalars": 0}).Reload()

    def curve(tag: str) -> np.ndarray:
        return np.array([(point.step / 1e6, point.value) for point in events.Scalars(tag)]).T

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    returns, divergence = figure.subplots(1, 2, width_ratios=[3, 2])
    steps, scores = curve("charts/episodic_return")
    bins = (steps / steps[-1] * 59.999).astype(int)
    means = [(steps[bins == i].mean(), scores[bins == i].mean()) for i in np.unique(bins)]
    returns.plot(steps, scores, ".", markersize=1.5, alpha=0.15, color="C0")
    returns.plot(*np.transpose(means), color="C0", label="training")
    returns.plot(*curve("eval/episodic_return"), "o-", color="C1", markersize=4, label="evaluation")
    returns.set(
        ylabel="return", title=f"{config['algorithm'].upper()} on {config['args']['env_id']}"
    )
    returns.legend(frameon=False, loc="upper left")
    for tag, label in ("others/max_kld", "largest"), ("charts/average_kld", "mean"):
        divergence.plot(*curve(tag), linewidth=0.7, label=label)
    divergence.set(ylabel="KL(old ‖ new)", title="The size of each update", yscale="log")
    divergence.legend(frameon=False, loc="lower left")
    for axes in returns, divergence:
        axes.set(xlabel="million env steps")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.picture, dpi=130)


if __name__ == "__main__":
    main()
