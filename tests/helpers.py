"""Small runs of any script, and ways to read what they stored."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppo_continuous as ppo
import spo_continuous as spo

ROOT = Path(__file__).parent.parent
ON_POLICY = [spo, ppo]
SCRIPTS = ON_POLICY
ON_POLICY_FLAGS = "--num_envs 4 --num_steps 16 --update_epochs 2 --critic_sizes 8 --num_workers 0"
TINY = dict.fromkeys(["spo", "ppo"], ON_POLICY_FLAGS + " --hidden_sizes 8")


def over(scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.ALGORITHM)


def flags(script, text="", **env_kwargs):
    """Flags for a run of a fraction of a second. Those in `text` take precedence."""
    common = "--env_id toy_envs:Counter-v0 --total_time_steps 256 --eval_episodes 2"
    words = f"{common} --torch_threads 1 --cuda False {TINY[script.ALGORITHM]} {text}".split()
    return [*words, "--env_kwargs", json.dumps(env_kwargs)] if env_kwargs else words


def settings(script, text="", **env_kwargs):
    return script.parse_args(flags(script, text, **env_kwargs))


def train(script, text="", **env_kwargs):
    return script.train(settings(script, "--run_dir run " + text, **env_kwargs))


def new_agent(script, text="", **env_kwargs):
    args = settings(script, text, **env_kwargs)
    script.set_up_torch(args)
    return args, script.Agent(args, script.Env(args))


def launch(program, words, **variables):
    """Start Python on a file, in a process group of its own."""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, str(program), *words]
    return subprocess.Popen(command, env=environment, start_new_session=True, **pipes)


def refusal(script, words):
    """The one line with which the command ends."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", ["script", *words])
        script.main()
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def read(path):
    if str(path).endswith(".json"):
        return json.loads(Path(path).read_text())
    return torch.load(path, weights_only=True)


def weights(folder):
    state = read(Path(folder, "checkpoint.pt"))["agent"]
    return {name: tensor.tolist() for name, tensor in state.items()}


def curves(folder):
    """What TensorBoard reads, but for the speed: {tag: [(step, value)]}."""
    events = EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False).Reload()
    tags = set(events.Tags()["scalars"]) - {"charts/SPS"}
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in tags}


def values(tag, folder="run"):
    return [value for _, value in curves(folder)[tag]]


def contents(folder):
    return {str(file): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def train_until(script, step, text="", **env_kwargs):
    """Train, and press Ctrl-C on reaching a step."""
    advance = script.Run.advance

    def interrupting(run, steps, *arguments, **options):
        if run.steps + steps >= step:
            run.request_stop(2, None)
        advance(run, steps, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(script.Run, "advance", interrupting)
        train(script, text, **env_kwargs)
