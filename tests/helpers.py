"""Small runs of any script, and ways to read what they stored."""

import csv
import importlib.util
import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ars
import ppo_continuous as ppo
import sac
import spo_continuous as spo
import td3
from runtools.new import new as rl_new

ROOT = Path(__file__).parent.parent
ON_POLICY = [spo, ppo]
OFF_POLICY = [sac, td3]
GRADIENT_SCRIPTS = ON_POLICY + OFF_POLICY
SCRIPTS = [*GRADIENT_SCRIPTS, ars]
WITH_WORKERS = [*ON_POLICY, ars]
# One for each loop. The rest is alike: project/test_copies.py holds that.
FAMILIES = [spo, sac, ars]
SMALL = "--num_envs 4 --hidden_sizes 8 --critic_sizes 8"
TINY = {
    "ars": "--num_directions 4 --top_directions 2 --num_workers 0",
    **dict.fromkeys(["spo", "ppo"], f"{SMALL} --num_steps 16 --update_epochs 2 --num_workers 0"),
    **dict.fromkeys(
        ["sac", "td3"], f"{SMALL} --learning_starts 64 --batch_size 8 --updates_per_step 0.25"
    ),
}
TINY["recurrent_ppo"] = f"{TINY['ppo']} --gru_size 4 --chunk_steps 8"
TINY["flash_sac"] = TINY["sac"].replace("hidden_sizes", "actor_width").replace("_sizes", "_width")
ALL_OPTIONS = [
    pytest.param(td3, "--tuned --n_step 3", id="td3"),
    pytest.param(sac, "--tuned --n_step 3 --num_critics 3", id="sac"),
    pytest.param(sac, "--tuned --value_network --delay_value", id="sac-value"),
]


def over(scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.ALGORITHM)


def flags(script, text="", **env_kwargs):
    """Flags for a run of a fraction of a second. Those in `text` take precedence."""
    common = "--env_id toy_envs:Counter-v0 --total_time_steps 256 --eval_episodes 2"
    tiny = TINY.get(script.__name__, TINY[script.ALGORITHM])
    words = f"{common} --torch_threads 1 --cuda False {tiny} {text}".split()
    return [*words, "--env_kwargs", json.dumps(env_kwargs)] if env_kwargs else words


def settings(script, text="", **env_kwargs):
    return script.parse_args(flags(script, text, **env_kwargs))


def train(script, text="", **env_kwargs):
    return script.train(settings(script, "--run_dir run " + text, **env_kwargs))


def edited(script, edits):
    """A copy of a script, in which each key of `edits` is replaced by its value, once."""
    source = Path(script.__file__).read_text()
    for old, new in edits.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    file = Path(f"edited_{script.digest(source)}.py").resolve()
    file.write_text(source)
    return import_file(file, file.stem)


def variant(name):
    """As rl-new writes it into the working folder."""
    rl_new([name])
    return import_file(Path(f"{name}.py"), name)


def import_file(file, name):
    spec = importlib.util.spec_from_file_location(name, file.resolve())
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def new_run(script, args):
    """What a collector and a learner ask of a run, without its trials."""
    with ExitStack() as cleanup:
        device = script.set_up_torch(args, cleanup)
    return SimpleNamespace(args=args, device=device, env=script.Env(args))


def new_agent(script, text="", **env_kwargs):
    args = settings(script, text, **env_kwargs)
    return args, script.Agent(args, new_run(script, args).env)


def new_rollout(script, text="", **env_kwargs):
    """For SPO or PPO: a learner, its collector, and a rollout whose rewards are not yet scaled."""
    args = settings(script, text, **env_kwargs)
    run = new_run(script, args)
    agent = script.Agent(args, run.env)
    run.policy = partial(as_policy, script, args)
    if not hasattr(script, "describe"):
        run.policy = lambda agent: partial(script.act_in_torch, agent)
    collector = script.Collector(args, run, agent, script.Workers(args, ExitStack(), args.num_envs))
    shape = args.num_steps, args.num_envs
    noise = (
        agent.layout.draw_noise(*shape)
        if script.ALGORITHM == "ppo"
        else torch.randn(*shape, len(agent.log_std))
    )
    rollout, _ = collector.collect(noise)
    return script.Learner(args, run, agent), collector, rollout


def play_live(script, agent, obs, noise):
    """As SAC, TD3 and a batch play an agent."""
    policy = script.LivePolicy(SimpleNamespace(device=torch.device("cpu")), agent)
    return policy(torch.as_tensor(obs), torch.as_tensor(noise)).numpy()


def as_policy(script, args, agent):
    """As a run plays an agent that it can describe."""
    description = script.describe(agent, script.Env(args), [])
    assert description
    return partial(script.act_in_numpy, description)


def new_collector(script, text="", **env_kwargs):
    """For SAC or TD3, with an empty buffer."""
    args = settings(script, text, **env_kwargs)
    run = new_run(script, args)
    buffer = script.choose_buffer(args)(args, run.env, run.device)
    envs = script.open_envs(args, ExitStack(), None)
    return script.Collector(args, run, script.Agent(args, run.env).to(run.device), buffer, envs)


def step_and_store(collector, warm_up):
    steps, episodes = collector.step(warm_up)
    collector.store(steps, episodes)


def new_learner(script, text=""):
    """For SAC or TD3: a learner whose targets differ from its networks, and a random batch."""
    args, agent = new_agent(script, text)
    for parameter in agent.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim > 0)
    buffer = script.ReplayBuffer(args, script.Env(args), torch.device("cpu"))
    buffer.add(3 * torch.randn(64, 6), torch.randn(64, 3), torch.rand(64) < 0.3)
    run = SimpleNamespace(args=args, device=torch.device("cpu"))
    batch = buffer.unpack(buffer.rows[:64], agent.obs_moments)
    return script.Learner(args, run, agent, buffer, None), batch


def one_critic(critics, index, obs, action):
    """One of the stacked critics, computed by hand."""
    first, _, last = critics
    hidden = (torch.cat([obs, action], 1) @ first.weight[index] + first.bias[index]).relu()
    return (hidden @ last.weight[index] + last.bias[index])[:, 0]


def launch(program, words, **variables):
    """Start Python on a file, in a process group of its own."""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, str(program), *words]
    return subprocess.Popen(command, env=environment, start_new_session=True, **pipes)


class Forked:
    """A command in a process group of its own. Forking spares it the seconds that imports take."""

    def __init__(self, program, words, **options):
        self.log = Path(f"output_{time.time_ns()}.log")
        self.log.touch()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=self.run, args=(program, words), kwargs=options)
        self.process.start()
        self.pid = self.process.pid

    def run(self, program, words, output="file", nohup=False, spare_bytes=0, **variables):
        os.setsid()
        os.environ.update(variables)
        sys.argv = ["program", *words]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)
        if spare_bytes:
            limit = int(psutil.Process().memory_info().vms + spare_bytes)
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        target = os.open(self.log, os.O_WRONLY | os.O_APPEND)
        streams = [open(os.dup2(target, number), "w", 1, closefd=False) for number in (1, 2)]
        sys.stdout, sys.stderr = (None, None) if output == "closed" else streams
        program.main()

    def output(self):
        return self.log.read_text()

    def poll(self):
        return self.process.exitcode

    def wait(self):
        wait_for(lambda: self.poll() is not None)
        return self.poll()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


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


def table(name="returns"):
    """The rows of one of a report's CSV files."""
    return list(csv.DictReader(Path(f"report/{name}.csv").read_text("utf-8-sig").splitlines()))


def assert_same_run(first, second):
    assert weights(first) == weights(second)
    assert curves(first) == curves(second)
    for key in "steps", "train_return", "eval_return":
        assert read(f"{first}/result.json")[key] == read(f"{second}/result.json")[key]


def contents(folder):
    return {str(file): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def train_until(script, step, text="", **env_kwargs):
    """Train, and press Ctrl-C on reaching a step."""
    advance = script.Run.advance

    def interrupting(run, steps, *arguments, **options):
        if run.steps + steps >= step:
            run.on_signal(signal.SIGINT, None)
        advance(run, steps, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(script.Run, "advance", interrupting)
        train(script, text, **env_kwargs)


def children():
    return [int(file.name[6:]) for file in Path().glob("child_*")]


def is_gone(pid):
    return not psutil.pid_exists(pid) or has_ended(psutil.Process(pid))
