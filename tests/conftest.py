import pytest
import torch
import torch._dynamo  # optimisers import it, which would cost each forked run seconds
from hypothesis import settings

import toy_envs

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    toy_envs.EVENTS.clear()
