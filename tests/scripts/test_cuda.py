"""The GPU paths. They run on the GPU if there is one, and else on an emulated one."""

import os
from contextlib import nullcontext

import pytest
import torch

import emulated_gpu
import toy_batches
from helpers import (
    ALL_OPTIONS,
    GRADIENT_SCRIPTS,
    OFF_POLICY,
    SCRIPTS,
    ars,
    curves,
    edited,
    flags,
    new_collector,
    over,
    ppo,
    read,
    refusal,
    settings,
    spo,
    step_and_store,
    train,
    train_until,
    values,
)
from runtools import play

HAS_GPU = torch.cuda.is_available()
TASK = "--env_id Pendulum-v1 --cuda"
emulated_only = pytest.mark.skipif(HAS_GPU, reason="it asks the emulator")


@pytest.fixture(autouse=True)
def gpu():
    with nullcontext() if HAS_GPU else emulated_gpu.emulate() as device:
        yield device
    torch.use_deterministic_algorithms(False)


def assert_close_runs(first, second):
    agents = [read(f"{folder}/checkpoint.pt")["agent"] for folder in (first, second)]
    torch.testing.assert_close(*agents, atol=1e-3, rtol=1e-3)


@over(GRADIENT_SCRIPTS)
def test_graphs_learn_what_the_plain_update_learns(script, gpu):
    train(script, TASK)
    train(script, f"{TASK} --cuda_graphs --run_dir graphs")
    assert read("run/config.json")["device"] != "cpu" and (HAS_GPU or gpu.replays > 10)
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
    train_until(script, 128, TASK)
    train(script, f"{TASK} --cuda_graphs --resume")
    assert_close_runs("run", "whole")
    assert not any(tensor.is_cuda for tensor in read("run/policy.pt")["agent"].values())
    assert train(script, f"{TASK} --resume --no_cuda --total_time_steps 320")["steps"] == 320


@pytest.mark.parametrize(("script", "options"), ALL_OPTIONS)
def test_the_options_for_learning_sooner_work_and_resume_in_graphs(script, options):
    text = f"{TASK} {options} --buffer_size 70"
    train(script, text)
    train_until(script, 128, f"{text} --cuda_graphs --run_dir graphs")
    train(script, f"{text} --cuda_graphs --run_dir graphs --resume")
    assert_close_runs("run", "graphs")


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


def stepper(script, text):
    """A function that makes one step of the training loop, and the collector."""
    collector = new_collector(script, f"{TASK} --num_envs 1 --updates_per_step 1 {text}")
    learner = script.Learner(collector.args, collector.policy.agent, collector.buffer, None)

    def step(number):
        step_and_store(collector, warm_up=False)
        learner.update(number, number + 1)

    return step, collector


@emulated_only
@over(OFF_POLICY)
@pytest.mark.parametrize("graphs", [False, True])
def test_a_step_waits_thrice(script, graphs, gpu):
    step, _ = stepper(script, f"--policy_delay 2 --cuda_graphs {graphs}")
    for number in range(64, 74):
        step(number)
    before = gpu.waits
    step(74)
    step(75)
    assert gpu.waits - before == 2 * 3


@pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="before torch 2.14")
@over(OFF_POLICY)
def test_no_product_is_sent_to_triton_which_needs_a_compiler(script):
    torch.backends.python_native.triton.enabled = True
    script.set_up_torch(settings(script, "--cuda"))
    assert not torch.backends.python_native.triton.enabled


@emulated_only
@pytest.mark.parametrize(
    ("planted", "said"),
    [("loss = loss * torch.ones(1)", "two devices"), ("loss.item()", "while a CUDA graph is")],
)
def test_the_emulator_catches_planted_faults(planted, said):
    copy = edited(spo, {"        loss.backward()": f"        {planted}\n        loss.backward()"})
    train(copy, "--run_dir cpu")
    with pytest.raises(RuntimeError, match=said):
        train(copy, "--cuda --cuda_graphs")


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
def test_torch_deterministic_reaches_torch_and_cublas(wanted, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    spo.set_up_torch(spo.Args(torch_deterministic=wanted, torch_threads=1))
    assert torch.are_deterministic_algorithms_enabled() == wanted
    assert ("CUBLAS_WORKSPACE_CONFIG" in os.environ) == wanted
    assert not (wanted and torch.utils.deterministic.fill_uninitialized_memory)


@emulated_only
@over(GRADIENT_SCRIPTS)
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_batch_on_the_device_is_not_copied_to_the_host_at_each_step(
    script, mode, gpu, monkeypatch
):
    fetched, steps = [], []

    def transfer(tensor, to_gpu, plain=gpu.transfer):
        if not to_gpu and emulated_gpu.is_marked(tensor) and 7 in tensor.shape:
            fetched.append(len(steps))
        return plain(tensor, to_gpu)

    def step(env, actions, plain=toy_batches.Ladder.step):
        assert actions.is_cuda
        steps.extend([0] * (env.num_envs == 7))
        return plain(env, actions)

    monkeypatch.setattr(gpu, "transfer", transfer)
    monkeypatch.setattr(toy_batches.Ladder, "step", step)
    text = "--env_id toy_batches:Ladder-v0 --cuda --cuda_graphs --num_envs 7 --total_time_steps 336"
    text += " --updates_per_step 0.05" * (script in OFF_POLICY)
    result = train(script, text, mode=mode, device="cuda")
    assert len(steps) == 48 and 3 <= len(set(fetched)) <= 5
    assert set(values("charts/episodic_return")) == {3, 6, 10} and result["eval_return"] == 4.5
    assert curves("run")["charts/episodic_return"][-1][0] > 322  # none is left on the device
