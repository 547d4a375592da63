import ast
import gc
import json
import os
import sys
from contextlib import nullcontext
from functools import cache

import gymnasium as gym
import pytest
import torch
import torch._dynamo  # optimisers import it, which would cost each forked run seconds
from hypothesis import settings

import emulated_gpu
import toy_envs
from emulated_gpu import HAS_GPU
from helpers import Forked, import_file
from runtools import tune
from runtools.sweep import jobs, probe

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
PARSE_ONCE = cache(ast.parse)  # or every run parses the toy envs again


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all of torch


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(ast, "parse", PARSE_ONCE)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # no test cuts the power
    torch.manual_seed(0)
    toy_envs.EVENTS.clear()


@pytest.fixture(autouse=True)
def forget_modules(in_an_empty_folder, tmp_path, monkeypatch):
    """Calling it undoes the imports from the test's folder, as a new process would."""
    known = set(sys.modules)

    def forget():
        for name in set(sys.modules) - known:
            module = sys.modules[name]
            if str(tmp_path) in str(getattr(module, "__dict__", {}).get("__spec__")):
                del sys.modules[name]
        for name in "Mine-v0", "Park-v0":
            gym.registry.pop(name, None)
        sys.path[:] = [folder for folder in sys.path if str(tmp_path) not in folder]
        sys.path_importer_cache.clear()

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield forget
    forget()


@pytest.fixture
def gpu():
    """The emulated GPU, or None where there is a real one."""
    with nullcontext() if HAS_GPU else emulated_gpu.emulate() as device:
        yield device


class Process(Forked):
    returncode = property(Forked.poll)

    def send_signal(self, number):
        os.kill(self.pid, number)


@pytest.fixture
def quick_answers(monkeypatch):
    """The script is asked in this process."""

    def ask(script, commands):
        names = vars(import_file(script, "asked_script"))
        return json.loads(json.dumps([probe.answer(names, flags) for flags in commands]))

    monkeypatch.setattr(tune.plan, "ask", ask)
    monkeypatch.setattr(jobs, "ask", ask)


@pytest.fixture
def forked_runs(monkeypatch, quick_answers):
    """Real runs, without the seconds that their imports take."""

    def start(job, cores, gpu):
        process = Process(import_file(job.script, "tuned_script"), job.command(1)[2:])
        job.log.unlink(missing_ok=True)
        job.log.hardlink_to(process.log)
        return process

    monkeypatch.setattr(jobs.Job, "start", start)
