"""Ordinary edits under --cuda_graphs: each learns what it learns without, or stops in one line."""

from pathlib import Path

import pytest

from emulated_gpu import emulated_only
from helpers import (
    assert_same_run,
    contents,
    edited,
    flags,
    ppo,
    read,
    refusal,
    sac,
    spo,
    td3,
    train,
    train_until,
)

pytestmark = pytest.mark.usefixtures("gpu")
TASK = "--env_id Pendulum-v1 --cuda --total_time_steps 384"
BACKWARD, LOOP = "        loss.backward()", "            with run.changing():  # a stop"
OPTIMIZER = "        self.compute_loss = "
ANCHORS = {"step": BACKWARD, "loop": LOOP, "init": OPTIMIZER}


def with_lines(script, **lines):
    """Each of `lines` goes into the gradient step, the training loop or Learner.__init__."""
    edits = {}
    for place, text in lines.items():
        anchor = ANCHORS[place]
        indent = anchor[: -len(anchor.lstrip())]
        edits[anchor] = "".join(f"{indent}{line}\n" for line in text.splitlines()) + anchor
    return edited(script, edits)


SECOND = "self.second = torch.optim.{}(agent.actor.parameters(), 1e-3{})"
COUNT = {"init": "self.count = 0"}
STOPPED = {
    "anneal a setting": (spo, "change at line", {"loop": "args.c_1 *= 0.9"}),
    "anneal a number": (
        sac,
        "change at line",
        {"init": "self.w = 1.0", "step": "loss = self.w * loss", "loop": "learner.w *= 0.99"},
    ),
    "change a number at the very end": (
        td3,
        "change at line",
        {"loop": "args.gamma = 0.5 if run.steps > 370 else 0.99"},
    ),
    "count calls": (
        ppo,
        "freeze count",
        COUNT | {"step": "self.count += 1\nloss = loss / self.count"},
    ),
    "branch rarely on a count": (
        td3,
        "freeze count",
        COUNT | {"step": "self.count += 1\nloss = 0 * loss if self.count % 37 == 0 else loss"},
    ),
    "branch rarely on a coin": (
        spo,
        "freeze random",
        {"step": "loss = 0 * loss if random.random() < 0.01 else loss"},
    ),
    "draw from NumPy": (sac, "freeze np.random", {"step": "loss = loss * np.random.rand()"}),
    "draw from a generator": (
        ppo,
        "freeze rng",
        {"init": "self.rng = np.random.default_rng(0)", "step": "loss = loss * self.rng.random()"},
    ),
    "draw on the host": (spo, "change at line", {"step": "loss = loss * torch.rand(())"}),
    "rebind a buffer in the loop": (
        ppo,
        "change at line",
        {"loop": "learner.w = learner.w * 0.9"}
        | {"init": "self.w = torch.ones((), device='cuda')", "step": "loss = self.w * loss"},
    ),
    "rebind a buffer in the step": (
        sac,
        "freeze mean",
        {"init": "self.mean = torch.ones((), device='cuda')"}
        | {"step": "self.mean = 0.9 * self.mean + loss.detach()\nloss = loss / self.mean"},
    ),
    "freeze a network half-way": (
        spo,
        "change at line",
        {"loop": "agent.critic.requires_grad_(run.steps < 256)"},
    ),
    "add an Adam": (
        ppo,
        "cannot record line",
        {"init": SECOND.format("Adam", ""), "step": "self.second.step()"},
    ),
    "item": (td3, "cannot record line", {"step": "loss = loss / (1 + abs(loss.item()))"}),
    "branch on a tensor": (
        spo,
        "cannot record line",
        {"step": "loss = loss if loss < 9 else -loss"},
    ),
    "mask": (sac, "cannot record line", {"step": "loss = loss + rows[rows > 0].mean()"}),
    "tensor from a list": (
        ppo,
        "cannot record line",
        {"step": "loss = loss * torch.tensor([2.0], device='cuda').sum()"},
    ),
    "distributions": (
        spo,
        "cannot record line",
        {"step": "loss = loss - torch.distributions.Normal(loss, 1.0).entropy()"},
    ),
}
NORMAL = "torch.distributions.Normal(0 * loss, self.agent.log_std.exp(), validate_args=False)"
LEARNED = {
    "anneal a tensor in place": (
        sac,
        {"init": "self.w = torch.ones((), device='cuda')", "step": "loss = self.w * loss"}
        | {"loop": "learner.w.mul_(0.99)"},
    ),
    "count in a tensor": (
        td3,
        {"init": "self.n = torch.zeros((), device='cuda')", "step": "loss = loss / self.n.add_(1)"},
    ),
    "draw with torch": (spo, {"step": "loss = loss * torch.rand_like(loss)"}),
    "add a capturable Adam": (
        ppo,
        {"init": SECOND.format("Adam", ", capturable=True"), "step": "self.second.step()"},
    ),
    "step an optimiser in the loop": (
        td3,
        {"init": SECOND.format("SGD", ""), "loop": "learner.second.step()"},
    ),
    "distributions without validation": (spo, {"step": f"loss = loss - {NORMAL}.entropy().sum()"}),
}


@pytest.mark.parametrize("name", STOPPED)
def test_an_edit_that_a_graph_cannot_follow_stops_the_run_in_one_line(name):
    script, cause, lines = STOPPED[name]
    copy = with_lines(script, **lines)
    train_until(copy, 64, TASK)
    before = contents("run")["run/checkpoint.pt"]
    said = refusal(copy, flags(copy, f"{TASK} --cuda_graphs --resume --run_dir run"))
    assert cause in said and "Add --no_cuda_graphs, or keep" in said
    assert contents("run")["run/checkpoint.pt"] == before and not Path("run/result.json").exists()
    if name == "item":
        number = int(said.partition("line ")[2].partition(".")[0])
        assert "loss.item()" in copy.SCRIPT.splitlines()[number - 1]


@pytest.mark.parametrize("name", LEARNED)
def test_an_edit_in_tensors_learns_what_it_learns_without_graphs(name):
    script, lines = LEARNED[name]
    copy = with_lines(script, **lines)
    train(copy, f"{TASK} --cuda_graphs --eval_every 128")
    train(copy, f"{TASK} --run_dir plain --eval_every 128")
    assert_same_run("run", "plain")
    assert read("run/config.json")["args"]["cuda_graphs"]


def test_an_edit_of_the_actor_that_plays_is_checked_too():
    edits = {"(action + noise).clamp": "(action + self.scale * noise).clamp"}
    edits[LOOP] = f"            agent.scale = 1 - run.steps / 384\n{LOOP}"
    edits["    def action(self"] = "    scale = 1.0\n\n    def action(self"
    copy = edited(td3, edits)
    assert "change at line" in refusal(copy, flags(copy, f"{TASK} --cuda_graphs"))


@emulated_only
def test_checks_grow_rare_and_a_released_script_has_none(gpu):
    text = f"{TASK} --total_time_steps 1088 --update_epochs 2"  # 128 gradient steps
    train(spo, text)
    assert gpu.captures == 1
    train(with_lines(spo, step="pass"), f"{text} --cuda_graphs --overwrite")
    assert gpu.captures == 1 + 1 + 6 + 3  # at 4, 8, ..., 128, and before the last saves
