"""Edits that researchers make to a copy. Each works, or stops with a line that names the cause."""

import re
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

from helpers import (
    FAMILIES,
    GRADIENT_SCRIPTS,
    ON_POLICY,
    ROOT,
    SCRIPTS,
    ars,
    curves,
    edited,
    flags,
    new_agent,
    new_learner,
    over,
    play_live,
    ppo,
    read,
    refusal,
    sac,
    spo,
    td3,
    train,
    train_until,
    weights,
)
from runtools import play, policy

TASK = "--env_id toy_envs:Drift-v0 --norm_obs --eval_every 128"
RESIDUAL, USE_RESIDUAL = re.findall(
    r"(?s)```python\n(.*?)```", (ROOT / "docs/changing.md").read_text()
)[2:4]


def new_actor(script, line):
    """The manual's class above Agent, and `line` in place of the one that makes the actor."""
    old = re.search(r"        self.actor = .*\n", Path(script.__file__).read_text())[0]
    outputs = {ppo: "outputs", sac: "2 * action_size"}.get(script, "action_size")
    return {"class Agent(": f"{RESIDUAL}\n\nclass Agent(", old: line.replace("outputs", outputs)}


NORMED = (
    "        self.actor = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Linear(8, outputs))\n"
)
STD_LINE = "        self.return_moments = "
STD_HEAD = {STD_LINE: f"        self.std_head = nn.Linear(3, 2)\n{STD_LINE}"}
EDITS = {
    **{(script, "layer_norm"): new_actor(script, NORMED) for script in GRADIENT_SCRIPTS},
    **{(script, "residual"): new_actor(script, USE_RESIDUAL) for script in GRADIENT_SCRIPTS},
    (spo, "squashed"): {"return self.actor(obs), ": "return self.actor(obs).tanh(), "},
    (ppo, "squashed"): {"return mean, self.log_std": "return mean.tanh(), self.log_std"},
    (sac, "squashed"): {"return mean, log_std.": "return 2 * (mean / 2).tanh(), log_std."},
    (td3, "squashed"): {"pre_tanh.tanh(), pre_tanh": "pre_tanh.sin(), pre_tanh"},
    (spo, "state_std"): STD_HEAD
    | {"(obs), self.log_std": "(obs), self.log_std + self.std_head(obs)"},
    (ppo, "state_std"): STD_HEAD
    | {"mean, self.log_std,": "mean, self.log_std + self.std_head(obs),"},
    (sac, "other_std"): {"log_std.clamp(*LOG_STD_RANGE)": "3.5 * log_std.tanh() - 1.5"},
    (ars, "squashed"): {"self.experts[0](raw_obs)": "self.experts[0](raw_obs).tanh()"},
}


EXPORTED = {(ppo, "state_std"), (sac, "residual"), (ars, "squashed")}  # each takes seconds


@pytest.mark.parametrize(("script", "edit"), EDITS, ids=lambda x: getattr(x, "ALGORITHM", x))
def test_an_edited_agent_is_what_plays_and_is_filmed_and_exported(script, edit, capsys):
    copy = edited(script, EDITS[script, edit])
    result = train(copy, TASK)
    assert capsys.readouterr().out.count("plays through torch") == 1
    for best in [], ["--best"]:
        assert "add --use_script" in refusal(play, ["run", *best])

    export = ["--export", "a.onnx"] if (script, edit) in EXPORTED else []
    played = play.play(["run", "--use_script", "--video", "a.gif", *export])
    assert played["mean_return"] == result["eval_return"]
    assert "Warning" not in capsys.readouterr().err and len(imageio.imread("a.gif")) > 2

    args, agent = new_agent(copy, TASK)
    agent.load_state_dict(read("run/policy.pt")["agent"])
    obs = torch.randn(9, 3)
    actions = agent.act(obs) if script is ars else agent.act(obs, torch.zeros(9, 2))
    space = copy.make_env(args).action_space
    expected = [copy.to_env_action(space, a) for a in actions.detach().numpy()]
    found = [policy.load("run", use_script=True)(obs.numpy())]
    if export:
        found += onnxruntime.InferenceSession("a.onnx").run(None, {"observation": obs.numpy()})
    assert all(each == pytest.approx(np.array(expected), abs=1e-5) for each in found)


@over(SCRIPTS)
def test_an_edited_network_resumes_exactly_with_any_workers(script):
    copy = edited(script, {"ACTIVATIONS[activation]()": "nn.PReLU()"})
    text = f"{TASK} --hidden_sizes 8 --activation tanh"
    train(copy, f"{text} --run_dir whole")
    train_until(copy, 128, text)
    train(copy, f"{text} --resume" + " --num_workers 2" * hasattr(script, "Workers"))
    assert weights("run") == weights("whole") and "networks" not in read("run/policy.pt")


@over(ON_POLICY)
def test_an_edit_that_only_real_observations_show_is_played(script, capsys):
    """This edit shows only on the env's own observations, and in no random trial."""
    rare = {"self.actor(obs)": "self.actor(obs) + (obs[..., :1] == 4)"}
    copy = edited(script, rare)
    train(copy, "--no_norm_obs --num_workers 2")
    assert capsys.readouterr().out.count("plays through torch") == 1
    in_torch = {"if description := describe(": "if description := False and describe("}
    train(edited(script, rare | in_torch), "--no_norm_obs --run_dir torch")
    assert weights("run") == weights("torch") and curves("run") == curves("torch")


@over([sac, td3])
def test_an_edit_that_only_real_observations_show_is_not_described(script):
    copy = edited(script, {"self.obs_moments(raw_obs)": "raw_obs + (raw_obs == 7)"})
    train(copy)
    assert "networks" not in read("run/policy.pt")


@over(ON_POLICY)
def test_an_edit_of_act_alone_is_refused(script):
    copy = edited(script, {"self.obs_moments(raw_obs)": "50 * self.obs_moments(raw_obs)"})
    assert "make an edit in Agent.distribution" in refusal(copy, flags(script))


@over(ON_POLICY)
def test_gaussian_terms_hold_for_a_deviation_that_depends_on_the_state(script):
    action, mean, log_std, old_mean, old_log_std = torch.randn(5, 7, 3)
    new, old = Normal(mean, log_std.exp()), Normal(old_mean, old_log_std.exp())
    ours = script.gaussian_log_prob(action, mean, log_std), script.gaussian_entropy(log_std)
    torch.testing.assert_close(ours, (new.log_prob(action).sum(-1), new.entropy().sum(-1)))
    kld = spo.gaussian_kl(old_mean, old_log_std, mean, log_std)
    torch.testing.assert_close(kld, kl_divergence(old, new).sum(-1))


@over(GRADIENT_SCRIPTS)
@pytest.mark.parametrize(
    "line",
    [
        "self.agent.zero_grad()",
        "self.optimizer.zero_grad(set_to_none=False)",
        "[setattr(each, 'data', each.data.clone()) for each in self.agent.critics.parameters()]",
    ],
)
def test_the_usual_ways_to_clear_gradients_and_set_weights_change_nothing(script, line):
    line = line.replace("critics", "critic") if script in ON_POLICY else line
    train(edited(script, {"        loss.backward()": f"        {line}\n        loss.backward()"}))
    train(script, "--run_dir plain")
    assert weights("run") == weights("plain")


@over([sac, td3])
def test_a_new_parameter_of_the_agent_learns(script):
    line = "        self.obs_moments, self.return_moments = "
    edits = {line: f"        self.gain = nn.Parameter(torch.ones(()))\n{line}"}
    call = "self.actor)(obs" if script is td3 else "self.actor(obs"
    edits[call] = f"{call} * self.gain"
    train(edited(script, edits))
    assert weights("run")["gain"] != 1


def test_sac_plays_the_distribution_that_its_loss_was_given():
    copy = edited(sac, {"log_std.exp() * noise\n": "log_std.exp() * noise / 3\n"})
    _, agent = new_agent(copy)
    obs, noise = torch.randn(5, 3), torch.randn(5, 2)
    mean, log_std = agent.actor(obs).detach().chunk(2, -1)
    expected = (mean + log_std.exp() * noise / 3).tanh()
    assert play_live(copy, agent, obs, noise) == pytest.approx(expected, abs=1e-6)
    torch.testing.assert_close(agent.sample(obs, noise).action, expected)


@pytest.mark.parametrize(
    ("script", "edit"),
    [(td3, {", target=True)": ")"}), (sac, {"agent.target_value(batch": "agent.value(batch"})],
)
def test_a_target_from_an_online_network_trains_only_the_critics(script, edit):
    learner, batch = new_learner(copy := edited(script, edit))
    copy.critic_loss(learner.args, learner.agent, batch)[0].backward()
    moved = {
        name for name, x in learner.agent.named_parameters() if x.grad is not None and x.grad.any()
    }
    assert {name.partition(".")[0] for name in moved} == {"critics"}


@over(SCRIPTS)
def test_a_wrapper_in_make_env_is_named_and_played(script):
    line = 'gym.make(name, **{"disable_env_checker": True} | kwargs)'
    result = train(edited(script, {line: f"gym.wrappers.ClipReward({line}, 0, 1)"}))
    assert "the wrapper ClipReward: add --use_script" in refusal(play, ["run"])
    assert play.play(["run", "--use_script"])["mean_return"] == result["eval_return"] == 5


def test_rl_play_says_when_the_same_episodes_give_another_return(capsys):
    train(edited(spo, {"self.score += reward": "self.score += 2 * reward"}))
    play.play(["run", "--seed", "5"])
    assert "Warning" not in capsys.readouterr().err
    play.play(["run"])
    assert "gave 30 in the run, and give 15 now" in capsys.readouterr().err


def test_no_code_of_a_run_folder_runs_unless_asked():
    train(edited(spo, EDITS[spo, "squashed"]), "--keep_policies")
    (script,) = Path("run").glob("script-*.py")
    script.write_text(f"{script.read_text()}\nPath('ran').touch()")
    with pytest.raises(policy.ToolError, match="use_script=True"):
        policy.load("run")
    assert not Path("ran").exists()
    act = policy.load("run/policies/step_256.pt", use_script=True)
    assert Path("ran").exists() and not Path("run/__pycache__").exists()
    assert not np.array_equal(act([0, 0, 7]), act([0, 0, 7], torch.Generator().manual_seed(1)))
    Path("run/policy.pt").rename("lone.pt")
    assert "needs the run folder" in refusal(play, ["lone.pt", "--use_script"])


def test_an_edited_hybrid_policy_is_exported():
    copy = edited(ppo, EDITS[ppo, "squashed"])
    result = train(copy, "--env_id toy_envs:Aim-v0 --stochastic_eval", actions="dict")
    played = play.play(["run", "--use_script", "--export", "a.onnx"])
    assert played["mean_return"] == result["eval_return"]
    outputs = onnxruntime.InferenceSession("a.onnx").get_outputs()
    assert [output.name for output in outputs] == ["action", "choice"]


@over([sac, td3])
def test_an_edited_actor_is_not_copied_at_each_step(script, monkeypatch):
    copies, copy = [], edited(script, EDITS[script, "layer_norm"])
    monkeypatch.setattr(
        nn.LayerNorm,
        "__setstate__",
        lambda self, state: copies.append(nn.Module.__setstate__(self, state)),
    )
    train(copy)
    in_a_short_run = len(copies)
    train(copy, "--overwrite --total_time_steps 512")
    assert len(copies) == 2 * in_a_short_run > 0


@over(GRADIENT_SCRIPTS)
def test_envs_are_played_in_eval_mode_and_each_module_gets_its_own_mode_back(script):
    _, agent = new_agent(script)
    agent.actor.append(nn.Dropout())
    agent.teacher = nn.BatchNorm1d(3).eval()
    assert play_live(script, agent, torch.ones(50, 3), torch.zeros(50, 2)).all()
    assert agent.actor[-1].training and not agent.teacher.training


@over(ON_POLICY)
def test_an_edit_that_a_later_rollout_first_shows_is_never_learned_from(script):
    rare = {"self.actor(obs)": "self.actor(obs) + (obs[..., :1] == 21)"}
    words = flags(script, "--no_norm_obs --run_dir run", length=30)
    assert "not the one that learns" in refusal(edited(script, rare), words)


@over(SCRIPTS)
def test_an_act_that_keeps_state_is_refused(script):
    smoothing = """
    def act(self, raw_obs, noise=None):
        self.last = 0.9 * getattr(self, "last", 0) + 0.1 * self.plain_act(raw_obs, noise)
        return self.last

    def plain_act(self, raw_obs: Tensor"""
    copy = edited(script, {"\n    def act(self, raw_obs: Tensor": smoothing})
    assert "keeps state between calls" in refusal(copy, flags(script))
    assert not Path("runs").exists()


def with_a_part(script, state):
    part = f"""class Part:
    def state_dict(self):
        return {state}

    def load_state_dict(self, state):
        Part.loaded = state


def train("""
    return edited(script, {"def train(": part, "run.start(agent": "run.start(mine=Part(), agent"})


@over(FAMILIES)
@pytest.mark.parametrize("value", ["np.random.default_rng()", "[{1, 2}]", "np.array(['a'])"])
def test_a_part_that_no_checkpoint_can_hold_is_refused_by_its_key(script, value):
    said = refusal(with_a_part(script, f"{{'inner': {{'rng': {value}}}}}"), flags(script))
    assert "cannot hold mine['inner']['rng']" in said and not Path("runs").exists()


@over(FAMILIES)
def test_a_part_gets_back_what_it_saved(script):
    state = "{'a': np.eye(2, dtype='u2'), 3: deque([(1, np.float32(2))], 5), 't': [torch.ones(2)]}"
    copy = with_a_part(script, state)
    train_until(copy, 128)
    train(copy, "--resume")
    assert repr(copy.Part.loaded) == repr(copy.Part().state_dict())
