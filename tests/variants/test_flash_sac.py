"""FlashSAC's networks, target and exploration, against slow forms of their formulas."""

import math
from itertools import groupby

import numpy as np
import pytest
import torch
from torch import nn

from helpers import new_collector, new_learner, train, values, variant, weights


@pytest.fixture
def flash():
    return variant("flash_sac")


def by_hand(network, index, x):
    """One of the stacked networks, in torch's own layers, by the batch's statistics."""

    def norm(part, x):
        return nn.functional.batch_norm(x, None, None, *part.affine[:, index], training=True)

    x = norm(network.input_norm, x) @ network.first.weight[index].T
    for block in network.blocks:
        wide = norm(block.wide_norm, x @ block.widen.weight[index].T).relu()
        x = x + norm(block.norm, wide @ block.narrow.weight[index].T).relu()
    x = nn.functional.rms_norm(x, x.shape[1:], network.gain[index, :, 0], 1e-6)
    return x @ network.head.weight[index].T + network.bias[index, :, 0]


def split_by_hand(masses, returns):
    split = np.zeros(101)
    for mass, value in zip(masses.tolist(), returns.tolist(), strict=True):
        place = 10 * (min(max(value, -5), 5) + 5)
        split[math.floor(place)] += mass * (1 - place % 1)
        split[math.ceil(place)] += mass * (place % 1)
    return split


def test_the_critics_loss_is_the_cross_entropy_to_the_warier_targets_moved_distribution(flash):
    learner, batch = new_learner(flash, "--gamma 0.9")
    agent, atoms = learner.agent, torch.linspace(-5, 5, 101)
    fresh = agent.sample(batch.next_obs, torch.randn(64, 2, generator=torch.manual_seed(1)))
    log_prob = flash.tanh_gaussian_log_prob(fresh.noise, fresh.log_std, fresh.pre_tanh)
    pairs = [(batch.obs, batch.action), (batch.next_obs, fresh.action)]
    both, expected = torch.cat([torch.cat(pair, 1) for pair in pairs]), 0
    ahead = [by_hand(agent.target_critics, i, both)[64:].softmax(1) for i in (0, 1)]
    own = sum(by_hand(agent.critics, i, both)[:64].log_softmax(1) for i in (0, 1)) / 2
    for row in range(64):
        masses = min((each[row] for each in ahead), key=atoms.dot)
        soft = atoms - 0.01 * log_prob[row]
        returns = batch.reward[row] + 0.9 * (1 - batch.terminated[row]) * soft
        expected -= split_by_hand(masses, returns) @ own[row].detach().numpy() / 64
    torch.manual_seed(1)
    assert flash.critic_loss(learner.args, agent, batch)[0].item() == pytest.approx(
        expected, rel=1e-4
    )


def test_a_gpu_splits_masses_alike(flash, gpu):
    masses, returns = torch.rand(3, 101), 4 * torch.randn(3, 101)
    expected = np.array([split_by_hand(*pair) for pair in zip(masses, returns, strict=True)])
    found = flash.onto_atoms(masses.to("cuda"), returns.to("cuda")).cpu()
    assert found.numpy() == pytest.approx(expected, abs=1e-4)


def test_weights_keep_their_lengths_rewards_their_scale_and_the_rate_follows_a_cosine(flash):
    train(flash, "--learning_rate 0.01 --gamma 0.5 --total_time_steps 400", length=3)
    state = {name: np.array(x) for name, x in weights("run").items()}
    for name in "actor.blocks.1.narrow.weight", "critics.head.weight":
        assert np.linalg.norm(state[name], axis=-1) == pytest.approx(1)
    assert np.square(state["critics.blocks.0.wide_norm.affine"]).sum((0, 2)) == pytest.approx(32)
    assert np.square(state["actor.gain"]).sum() == pytest.approx(8)
    assert state["largest_return"] == 5.25
    expected = [
        0.0075 + 0.0025 * math.cos(math.pi * (step - 4) / 400) for step in (100, 200, 300, 400)
    ]
    assert values("charts/learning_rate") == pytest.approx(expected)


def test_noise_is_held_for_k_steps_with_a_chance_that_falls_as_its_square(flash):
    collector = new_collector(flash)
    draws = [collector.draw_noise()[0, 0].item() for _ in range(8000)]
    holds = np.array([len(list(same)) for _, same in groupby(draws)])
    chances = np.arange(1.0, 17) ** -2
    assert holds.max() == 16
    assert np.bincount(holds)[1:] / len(holds) == pytest.approx(chances / chances.sum(), abs=0.02)


def test_it_learns_from_only_what_the_actor_may_see(flash):
    text = "--env_id toy_batches:Spied-v0 --actor_obs side --total_time_steps 900"
    text += " --actor_width 16 --critic_width 16 --updates_per_step 1"
    assert train(flash, f"{text} --learning_rate 3e-3 --batch_size 32")["eval_return"] > -0.4
