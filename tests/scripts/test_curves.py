"""TensorBoard while it watches, and Weights & Biases offline."""

import os
import signal
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from helpers import (
    FAMILIES,
    Forked,
    curves,
    flags,
    over,
    spo,
    train,
    train_until,
    wait_for,
)

RETURN = "charts/episodic_return"


@over(FAMILIES)
def test_tensorboards_python_loader_follows_a_resume_and_an_overwrite(script, monkeypatch):
    def seen():
        points = watcher.Reload().Tensors(RETURN)
        return [(point.step, make_ndarray(point.tensor_proto).item()) for point in points]

    train_until(script, 64)
    watcher = EventAccumulator("run", tensor_size_guidance={"scalars": 0})
    saved = seen()
    with monkeypatch.context() as patch:  # as after kill -9: points past the checkpoint
        patch.setattr(script, "write", lambda *_: None)
        train_until(script, 192, "--resume")
    assert len(seen()) > len(saved) > 0
    train(script, "--resume")
    assert seen() == curves("run")[RETURN]
    train(script, "--overwrite", reward=1)
    assert seen() == curves("run")[RETURN] and {score for _, score in seen()} == {5}


def exit_code_of(file):
    """From the run's offline log, in which the last record of each kind counts."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, codes = file.read_bytes(), 7, []  # LevelDB's log, in blocks of 32 kB
    while position + 7 <= len(data):
        length, kind = (
            int.from_bytes(data[position + 4 : position + 6], "little"),
            data[position + 6],
        )
        if kind == 1 and (x := Record.FromString(data[position + 7 :][:length])).HasField("exit"):
            codes.append(x.exit.exit_code)
        position += 7 + length
        position += -position % 32768 if -position % 32768 < 7 else 0
    return codes[-1]


def test_track_keeps_one_run_over_a_stop_and_tells_a_stop_from_a_failure():
    pytest.importorskip("wandb")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    offline |= {f"WANDB_{name}_DIR": os.getcwd() for name in ("CONFIG", "CACHE", "DATA")}
    words = flags(spo, "--env_id toy_envs:Faulty-v0 --run_dir run --track")
    with Forked(spo, words, TOY_FAULT="hang", **offline) as run:
        wait_for(Path("hanging").exists)
        os.killpg(run.pid, signal.SIGTERM)
        assert run.wait() == 143 and "Traceback" not in run.output()
    # The folders' names tell neither the order nor the id of starts that fall in one second.
    pattern = "run/wandb/offline-run-*/run-*.wandb"
    logs = list(Path().glob(pattern))
    for typed, fault, status in ("--resume", "", 0), ("--overwrite", "raise_in_step", 1):
        with Forked(spo, [*words, typed], TOY_FAULT=fault, **offline) as run:
            assert run.wait() == status, run.output()
        logs += set(Path().glob(pattern)) - set(logs)
    stopped, resumed, replaced = (log.name for log in logs)  # run-ID.wandb
    assert stopped == resumed != replaced
    assert list(map(exit_code_of, logs)) == [0, 0, 1]
