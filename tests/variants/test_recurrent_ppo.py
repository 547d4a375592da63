"""Recurrent PPO remembers, trains through time, and exports its memory."""

import json
import re

import gymnasium as gym
import onnxruntime
import pytest
import torch

from helpers import ROOT, flags, new_rollout, ppo, refusal, train, variant
from runtools import play

CUE = "--env_id toy_envs:Cue-v0 --total_time_steps 6e3 --learning_rate 0.01 --eval_episodes 40"
CUE += " --num_envs 16 --num_mini_batches 2"


@pytest.fixture
def recurrent():
    return variant("recurrent_ppo")


def test_it_remembers_a_cue_that_plain_ppo_cannot(recurrent):
    assert train(ppo, f"{CUE} --run_dir plain")["eval_return"] < 0.7
    assert train(recurrent, f"{CUE} --gru_size 8")["eval_return"] == 1


def test_chunks_unroll_as_torchs_gru_does_from_each_episodes_start(recurrent):
    learner, _, rollout = new_rollout(recurrent, "--num_mini_batches 1", length=5)
    agent, batch = learner.agent, learner.prepare(rollout)
    (chunks,) = recurrent.shuffle(learner.args, batch)
    chunks = recurrent.Batch(*chunks)
    chunks.obs.requires_grad_()
    for part in agent.actor_memory, agent.critic_memory:
        gru = torch.nn.GRU(3, 4)
        gru.load_state_dict({f"{name}_l0": x for name, x in part.cell.state_dict().items()})
        episodes = batch.obs.view(16, 4, -1)[..., :3].split(5)
        expected = torch.cat([gru(episode)[0] for episode in episodes]).flatten(0, 1)
        rows = [batch.obs.tolist().index(row) for row in chunks.obs.flatten(0, 1).tolist()]
        torch.testing.assert_close(part(chunks.obs), expected[rows])
    first = int((chunks.obs[:, 0, 0] == 0).nonzero()[0])  # a chunk whose episode ends at step 4
    for step, reaches in (4, [True] * 5 + [False] * 3), (6, [False] * 5 + [True, True, False]):
        value = agent.value(chunks.obs).view(-1, 8)[first, step]
        (gradient,) = torch.autograd.grad(value, chunks.obs)
        assert gradient[first, :, 1].ne(0).tolist() == reaches


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_batchs_episodes_start_without_memory_and_end_with_it(recurrent, mode, device):
    args = recurrent.parse_args(
        flags(recurrent, "--env_id toy_batches:Ladder-v0", mode=mode, device=device)
    )
    batch = recurrent.BatchedEnv(recurrent.Env(args, 4), torch.device("cpu"), seed=0)
    for _ in range(9):
        batch.step(torch.full((4, 9), 0.5))
    (is_real, obs, _, next_obs, *_), _ = batch.fetch()
    assert (obs[is_real][:, -1] == 0.5 * (obs[is_real][:, 0] > 0)).all()
    assert (next_obs[is_real][:, -1] == 0.5).all()


def test_the_manuals_loop_runs_the_export_to_the_runs_own_return(recurrent):
    result = train(recurrent, "--env_id toy_envs:Drift-v0 --eval_episodes 1 --learning_rate 0.01")
    play.play(["run", "--use_script", "--export", "policy.onnx"])
    (loop,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/variants.md").read_text())
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("Drift-v0", disable_env_checker=True))
    exec(loop, {"env": env})
    assert env.return_queue[0] == pytest.approx(result["eval_return"], rel=1e-5)


def test_an_export_takes_only_what_the_actor_sees_and_gives_choices(recurrent):
    train(recurrent, "--env_id toy_batches:Spied-v0 --actor_obs side", actions="dict")
    play.play(["run", "--use_script", "--export", "a.onnx"])
    session = onnxruntime.InferenceSession("a.onnx")
    assert {x.name: x.shape[1] for x in session.get_inputs()} == {"observation": 1, "memory": 8}
    assert [x.name for x in session.get_outputs()] == ["action", "choice", "next_memory"]
    assert json.loads(session.get_modelmeta().custom_metadata_map["observation_names"]) == ["side"]


@pytest.mark.parametrize(
    ("text", "said"), [("--chunk_steps 5", "must divide"), ("--num_mini_batches 9", "fewer chunks")]
)
def test_chunks_that_do_not_fit_are_refused(recurrent, text, said):
    assert said in refusal(recurrent, flags(recurrent, text))
