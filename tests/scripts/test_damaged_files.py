"""A damaged file is named, and never gives other numbers."""

import json
import os
import random
import shutil
import struct
from pathlib import Path

import pytest
import torch

from helpers import FAMILIES, SCRIPTS, contents, flags, over, read, refusal, spo, train, train_until
from runtools import play, policy
from runtools.report.groups import read_groups
from runtools.report.runs import RETURN


def damage(file, tensor, new):
    """Change the start of a tensor's bytes, and leave the archive's layout alone."""
    data, old = Path(file).read_bytes(), tensor.numpy().tobytes()
    assert old in data
    Path(file).write_bytes(data.replace(old, new(old), 1))


DAMAGE = [lambda old: bytes([old[0] ^ 1]) + old[1:], lambda old: bytes(len(old))]


@over(SCRIPTS)
@pytest.mark.parametrize("new", DAMAGE, ids=["bit", "zeros"])
def test_a_damaged_checkpoint_or_policy_is_refused(script, new):
    train_until(script, 128, "--env_id toy_envs:Drift-v0")
    for file in "run/checkpoint.pt", "run/policy.pt":
        damage(file, next(x for x in read(file)["agent"].values() if x.ndim == 2), new)
    before, task = contents("run"), "--env_id toy_envs:Drift-v0"
    for typed in "--run_dir run --resume", "--init_from run":
        assert "damaged" in refusal(script, flags(script, f"{task} {typed}"))
    assert "damaged" in refusal(play, ["run"]) and contents("run") == before


def test_no_flipped_bit_gives_other_weights():
    train(spo)
    data, rng, refused = Path("run/policy.pt").read_bytes(), random.Random(0), 0
    expected = policy.load("run")([1, 2, 3]).tolist()
    for _ in range(150):
        flipped = bytearray(data)
        flipped[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        Path("flipped.pt").write_bytes(flipped)
        try:
            assert policy.load("flipped.pt")([1, 2, 3]).tolist() == expected
        except policy.ToolError:
            refused += 1
    assert refused > 50


def test_a_damaged_point_is_left_out_of_a_report_and_named():
    train(spo, reward=10.0)
    (file,) = Path("run").glob("events.*")
    (before,), _ = read_groups([Path("run")], [RETURN], False)
    data = file.read_bytes()
    point = RETURN.encode() + b"\x15"
    file.write_bytes(data.replace(point + struct.pack("f", 50), point + struct.pack("f", 9e20), 1))
    (after,), notes = read_groups([Path("run")], [RETURN], False)
    assert after.runs[0].curves[RETURN][:, 2].tolist() == [50] * (
        len(before.runs[0].curves[RETURN]) - 1
    )
    assert "damaged" in notes[0]


@over(FAMILIES)
def test_an_empty_result_and_a_policy_in_place_of_the_checkpoint_are_named(script):
    train(script)
    Path("run/result.json").write_text("")
    resume = flags(script, "--run_dir run --resume")
    assert "result.json is cut off, damaged" in refusal(script, resume)
    os.remove("run/result.json")
    shutil.copy("run/policy.pt", "run/checkpoint.pt")
    assert "checkpoint.pt is not the file that is needed" in refusal(script, resume)


@over(FAMILIES)
@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_cut_off_checkpoint_is_named(script, share):
    train_until(script, 128)
    os.truncate("run/checkpoint.pt", int(share * os.path.getsize("run/checkpoint.pt")))
    before = contents("run")
    assert "checkpoint.pt is cut off" in refusal(script, flags(script, "--run_dir run --resume"))
    assert contents("run") == before


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@over(SCRIPTS)
def test_pickled_code_is_never_run(script):
    torch.save({"format": 1, "agent": Trap()}, "trap.pt")
    assert "not a run's file" in refusal(script, flags(script, "--init_from trap.pt"))
    assert os.listdir() == ["trap.pt"]


@over(FAMILIES)
def test_a_newer_format_is_refused(script):
    train(script)
    Path("run/config.json").write_text(json.dumps(read("run/config.json") | {"format": 3}))
    assert "needs a newer script" in refusal(script, flags(script, "--run_dir run --resume"))
