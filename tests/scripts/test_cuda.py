"""The GPU paths. They run on the GPU if there is one, and else on an emulated one."""

import os
from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import emulated_gpu
from emulated_gpu import HAS_GPU, emulated_only
from helpers import (
    ALL_OPTIONS,
    GRADIENT_SCRIPTS,
    OFF_POLICY,
    ON_POLICY,
    SCRIPTS,
    ars,
    assert_same_run,
    curves,
    edited,
    flags,
    import_file,
    over,
    ppo,
    read,
    refusal,
    sac,
    settings,
    spo,
    train,
    train_until,
    values,
)
from runtools import play

TASK = "--env_id Pendulum-v1 --cuda"
PLAIN = f"{TASK} --no_cuda_graphs"
pytestmark = pytest.mark.usefixtures("gpu")


def assert_close_runs(first, second):
    agents = [read(f"{folder}/checkpoint.pt")["agent"] for folder in (first, second)]
    torch.testing.assert_close(*agents, atol=1e-3, rtol=1e-3)


@over(GRADIENT_SCRIPTS)
def test_graphs_are_the_default_and_learn_what_the_plain_update_learns(script, gpu, capsys):
    train(script, PLAIN)
    assert HAS_GPU or gpu.replays == 0
    train(script, f"{TASK} --run_dir graphs")
    assert read("run/config.json")["device"] != "cpu" and (HAS_GPU or gpu.replays > 10)
    assert_same_run("run", "graphs")
    assert "--cuda_graphs" not in capsys.readouterr().out


@over(GRADIENT_SCRIPTS)
def test_an_edited_script_has_graphs_only_when_asked_and_says_so_once(script, capsys):
    def uses_graphs(script, text):
        train(script, f"{TASK} {text}")
        return read("run/config.json")["args"]["cuda_graphs"]

    copy = edited(script, {"import argparse\n": "import argparse  # mine\n"})
    train_until(script, 128, TASK)
    assert not uses_graphs(copy, "--resume")
    assert capsys.readouterr().out.count("--cuda_graphs is many times faster") == 1
    assert uses_graphs(script, "--resume --total_time_steps 320")
    assert not uses_graphs(copy, "--overwrite --no_cuda_graphs")
    assert not uses_graphs(script, "--resume --total_time_steps 320")
    assert uses_graphs(copy, "--overwrite --cuda_graphs")
    assert "--cuda_graphs" not in capsys.readouterr().out


def test_a_copy_with_another_name_and_windows_line_ends_is_not_edited():
    Path("mine.py").write_bytes(spo.SCRIPT.replace("\n", "\r\n").encode())
    assert import_file(Path("mine.py"), "mine").Args().cuda_graphs


@pytest.mark.parametrize(
    "options",
    [
        "--value_norm popart --recompute_adv --target_kl 0.1 --action_std 1 0.5 --tanh_mean",
        "--env_id CartPole-v1 --optimizer rmsprop --value_lr 1e-3",
        "--desired_kl 1e-4",
    ],
)
def test_graphs_work_with_ppos_options(options):
    train(ppo, f"{PLAIN} {options}")
    train(ppo, f"{TASK} {options} --cuda_graphs --num_workers 2 --run_dir graphs")
    assert_close_runs("run", "graphs")


@over(GRADIENT_SCRIPTS)
def test_a_gpu_run_resumes_on_the_gpu_and_on_the_cpu(script):
    train(script, f"{TASK} --run_dir whole")
    train_until(script, 64, TASK)
    train_until(script, 128, f"{PLAIN} --resume")
    train(script, f"{TASK} --cuda_graphs --resume")
    assert_same_run("run", "whole")
    assert not any(tensor.is_cuda for tensor in read("run/policy.pt")["agent"].values())
    assert train(script, f"{TASK} --resume --no_cuda --total_time_steps 320")["steps"] == 320


@pytest.mark.parametrize(("script", "options"), ALL_OPTIONS)
def test_the_options_for_learning_sooner_work_and_resume_in_graphs(script, options):
    text = f"{TASK} {options} --buffer_size 70"
    train(script, f"{text} --no_cuda_graphs")
    train_until(script, 128, f"{text} --cuda_graphs --run_dir graphs")
    train(script, f"{text} --cuda_graphs --run_dir graphs --resume")
    assert_same_run("run", "graphs")


@over(OFF_POLICY)
def test_hindsight_and_demonstrations_work_in_graphs(script, monkeypatch, tmp_path):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    text = "--env_id toy_envs:Bits-v0 --her future --buffer_size 100 --cuda"
    train(script, f"{text} --run_dir teacher")
    play.play(["teacher", "--record", "mine-v0"])
    train(script, f"{text} --demos mine-v0 --no_cuda_graphs")
    train_until(script, 128, f"{text} --demos mine-v0 --cuda_graphs --run_dir graphs")
    train(script, f"{text} --demos mine-v0 --cuda_graphs --run_dir graphs --resume")
    assert_same_run("run", "graphs")


def test_the_gate_of_ars_trains_on_the_gpu():
    text = "--env_id toy_envs:Mirror-v0 --num_experts 2 --num_workers 2"
    train(ars, text)
    train_until(ars, 1, f"{text} --cuda --run_dir gpu")
    train(ars, f"{text} --cuda --run_dir gpu --resume")
    assert read("gpu/config.json")["device"] != "cpu"
    assert_close_runs("run", "gpu")


def count_waits(script, gpu, monkeypatch):
    """A list that gets the waits of each turn of the training loop."""
    counts = []

    def advance(*arguments, plain=script.Run.advance):
        plain(*arguments)
        counts.append(gpu.waits)
        gpu.waits = 0

    monkeypatch.setattr(script.Run, "advance", advance)
    return counts


@emulated_only
@over(OFF_POLICY)
@pytest.mark.parametrize("options", ["", "--tuned", "--tuned --no_cuda_graphs"])
def test_a_step_of_single_envs_waits_once(script, options, gpu, monkeypatch):
    waits = count_waits(script, gpu, monkeypatch)
    train(script, f"{TASK} --num_envs 2 --updates_per_step 0.5 {options}")
    assert waits[50:] == [1] * 49 + [2] + [1] * 28  # and once for the metrics


@emulated_only
@over(OFF_POLICY)
def test_the_next_action_is_replayed_and_on_its_way_before_the_update(script, gpu, monkeypatch):
    queued = []

    def update(learner, *steps, plain=script.Learner.update):
        queued.append((len(gpu.in_flight), gpu.replays))
        return plain(learner, *steps)

    monkeypatch.setattr(script.Learner, "update", update)
    train(script, TASK)
    assert [copies for copies, _ in queued] == [0] * 16 + [1] * 48
    assert queued[-1][1] - queued[-2][1] == 2  # an update and an action


@pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="before torch 2.14")
@over(OFF_POLICY)
def test_no_product_is_sent_to_triton_which_needs_a_compiler(script):
    before = torch.backends.python_native.triton.enabled
    with ExitStack() as cleanup:
        script.set_up_torch(settings(script, "--cuda"), cleanup)
        assert not torch.backends.python_native.triton.enabled
    assert torch.backends.python_native.triton.enabled == before


@emulated_only
def test_the_emulator_catches_planted_faults():
    planted = "        loss = loss * torch.ones(1)\n        loss.backward()"
    copy = edited(spo, {"        loss.backward()": planted})
    train(copy, "--run_dir cpu")
    with pytest.raises(RuntimeError, match="two devices"):
        train(copy, "--cuda")
    hasty = edited(sac, {"self.arrival.synchronize()": "pass"})
    assert "the actions are NaN" in refusal(hasty, flags(sac, "--cuda"))


@emulated_only
@over(SCRIPTS)
def test_a_gpu_without_kernels_gives_one_line(script, gpu, monkeypatch):
    def launch(*_):
        raise torch.AcceleratorError("CUDA error: no kernel image is available\nCompile with ...")

    monkeypatch.setattr(gpu, "launch", launch)
    said = refusal(script, flags(script, "--cuda" + " --num_experts 2" * (script is ars)))
    assert said.endswith("no kernel image is available): add --no_cuda") and os.listdir() == []
    assert train(script, "--cuda" if script is ars else "--no_cuda")["eval_return"] == 15


@over(OFF_POLICY)
def test_a_buffer_on_the_gpu_must_fit_the_host_that_saves_it(script):
    typed = "--cuda --buffer_size 1e13 --total_time_steps 1e13"
    assert "GB: lower --buffer_size" in refusal(script, flags(script, typed))


@pytest.mark.parametrize("wanted", [True, False])
def test_torchs_switches_hold_for_the_run_alone(wanted, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    with ExitStack() as cleanup:
        spo.set_up_torch(spo.Args(torch_deterministic=wanted, tf32=wanted), cleanup)
        assert torch.are_deterministic_algorithms_enabled() == wanted
        assert torch.backends.cuda.matmul.allow_tf32 == wanted
        assert ("CUBLAS_WORKSPACE_CONFIG" in os.environ) == wanted
        assert torch.utils.deterministic.fill_uninitialized_memory != wanted
    assert not torch.are_deterministic_algorithms_enabled() and torch.get_num_threads() == 1
    assert not torch.backends.cuda.matmul.allow_tf32


LADDER = "--env_id toy_batches:Ladder-v0 --cuda --num_envs 7 --total_time_steps 672"


@emulated_only
@over(GRADIENT_SCRIPTS)
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_batch_stays_on_the_device(script, mode, gpu, monkeypatch):
    fetched, described = [], []

    def transfer(tensor, to_gpu, *rest, plain=gpu.transfer):
        if not to_gpu and emulated_gpu.is_marked(tensor):
            fetched.append(tensor.shape[-2:])
        return plain(tensor, to_gpu, *rest)

    def policy(run, agent, plain=script.Run.policy):
        described.append(run.steps)
        return plain(run, agent)

    monkeypatch.setattr(gpu, "transfer", transfer)
    monkeypatch.setattr(script.Run, "policy", policy)
    waits = count_waits(script, gpu, monkeypatch)
    options = "--update_epochs 6" if script in ON_POLICY else "--n_step 3"
    result = train(script, f"{LADDER} --tuned {options}", mode=mode, device="cuda")
    assert set(values("charts/episodic_return")) == {3, 6, 10} and result["eval_return"] == 4.5
    assert curves("run")["charts/episodic_return"][-1][0] > 658  # none is left on the device
    assert described == [672]  # for the evaluation
    if script in ON_POLICY:
        assert max(waits[2:]) <= 7
    else:  # and twice more with the metrics, for them and for a sample of the observations
        assert set(waits[20:]) == {1, 3} and waits[20:].count(3) == 5 and fetched.count((7, 2)) == 6


@over(GRADIENT_SCRIPTS)
def test_a_batch_on_the_device_learns_the_same_in_graphs(script):
    for folder, graphs in ("run", True), ("plain", False):
        text = f"{LADDER} --tuned --run_dir {folder} --cuda_graphs {graphs}"
        train_until(script, 336, text, device="cuda")
        train(script, f"{text} --resume", device="cuda")
    assert_same_run("run", "plain")


@over(OFF_POLICY)
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_n_step_rows_and_moments_on_the_device_are_those_of_the_host(script, mode):
    stored = []
    for device in "cuda", "cpu":
        text = f"{LADDER} --tuned --n_step 3 --buffer_size 100 --cuda {device == 'cuda'}"
        train(script, f"{text} --overwrite", mode=mode, device=device)
        state = read("run/checkpoint.pt")
        (rows,) = state["buffer"]["pieces"]
        moments = [x for name, x in state["agent"].items() if "moments" in name]
        stored.append([rows[:, :4], rows[:, 5:], *moments])  # all but the action
    torch.testing.assert_close(*stored)


def test_spo_trains_on_humanoid_in_graphs(gpu):
    words = "--total_time_steps 6144 --eval_episodes 2 --update_epochs 2 --torch_threads 1"
    result = spo.train(spo.parse_args(words.split()))
    assert result["eval_return"] > 100 and (HAS_GPU or gpu.replays == 13)


@over(GRADIENT_SCRIPTS)
def test_runs_with_the_default_networks_repeat_and_resume_bit_for_bit(script):
    sizes = "--hidden_sizes 256 256 --critic_sizes 256 256 --batch_size 256 --total_time_steps 128"
    if script in ON_POLICY:
        sizes = "--hidden_sizes 64 64 --critic_sizes 64 64 --num_steps 128 --total_time_steps 2048"
    text = f"--cuda --env_id Hopper-v5 {sizes}"
    train(script, text)
    train(script, f"{text} --run_dir again")
    train_until(script, 1024 if script in ON_POLICY else 96, f"{text} --run_dir resumed")
    train(script, f"{text} --run_dir resumed --resume")
    assert_same_run("run", "again")
    assert_same_run("run", "resumed")


@pytest.mark.parametrize(
    ("device", "remark"), [("cuda", ""), ("cpu", ", with the simulator on cpu,")]
)
def test_the_opening_line_says_where_the_simulator_is(device, remark, capsys):
    train(ppo, LADDER, device=device)
    assert f"Training on the GPU{remark} from step 0" in capsys.readouterr().out


def test_no_cuda_reaches_a_simulator_that_chooses_its_device(monkeypatch):
    monkeypatch.setitem(gym.spec("Ladder-v0").kwargs, "device", "auto")
    assert ppo.make_env(settings(ppo, f"{LADDER} --no_cuda")).device == "cpu"
