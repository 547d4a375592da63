"""The GPU paths. Without a GPU these skip, and the summary says so."""

import pytest
import torch

from helpers import GRADIENT_SCRIPTS, OFF_POLICY, ars, over, ppo, read, train, train_until
from runtools import play

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
TASK = "--env_id Pendulum-v1 --total_time_steps 512 --cuda"


def assert_close_runs(first, second):
    agents = [read(f"{folder}/checkpoint.pt")["agent"] for folder in (first, second)]
    torch.testing.assert_close(*agents, atol=1e-3, rtol=1e-3)


@over(GRADIENT_SCRIPTS)
def test_graphs_learn_what_the_plain_update_learns(script):
    train(script, TASK)
    train(script, f"{TASK} --cuda_graphs --run_dir graphs")
    assert read("run/config.json")["device"] != "cpu"
    assert_close_runs("run", "graphs")


@pytest.mark.parametrize(
    "options",
    [
        "--value_norm popart --recompute_adv --target_kl 0.1 --action_std 1 0.5 --tanh_mean",
        "--env_id CartPole-v1 --optimizer rmsprop --value_lr 1e-3",
    ],
)
def test_graphs_work_with_ppos_options(options):
    train(ppo, f"{TASK} {options}")
    train(ppo, f"{TASK} {options} --cuda_graphs --num_workers 2 --run_dir graphs")
    assert_close_runs("run", "graphs")


@over(GRADIENT_SCRIPTS)
def test_a_gpu_run_resumes_on_the_gpu_and_on_the_cpu(script):
    train(script, f"{TASK} --run_dir whole")
    train_until(script, 256, TASK)
    train(script, f"{TASK} --cuda_graphs --resume")
    assert_close_runs("run", "whole")
    assert not any(tensor.is_cuda for tensor in read("run/policy.pt")["agent"].values())
    assert train(script, f"{TASK} --resume --no_cuda --total_time_steps 640")["steps"] == 640


@over(OFF_POLICY)
def test_hindsight_and_demonstrations_work_in_graphs(script, monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    text = "--env_id toy_envs:Bits-v0 --her future --buffer_size 100 --cuda"
    train(script, f"{text} --run_dir teacher")
    play.play(["teacher", "--record", "mine-v0"])
    train(script, f"{text} --demos mine-v0")
    train_until(script, 128, f"{text} --demos mine-v0 --cuda_graphs --run_dir graphs")
    train(script, f"{text} --demos mine-v0 --cuda_graphs --run_dir graphs --resume")
    assert_close_runs("run", "graphs")


def test_the_gate_of_ars_trains_on_the_gpu():
    text = "--env_id toy_envs:Mirror-v0 --num_experts 2 --num_workers 2"
    train(ars, text)
    train_until(ars, 1, f"{text} --cuda --run_dir gpu")
    train(ars, f"{text} --cuda --run_dir gpu --resume")
    assert read("gpu/config.json")["device"] != "cpu"
    assert_close_runs("run", "gpu")
