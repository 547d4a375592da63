"""Batched simulators as Gymnasium VectorEnvs: --env_id runtools.sims:envpool/HalfCheetah-v4

Importing this registers the tasks of each simulator that is installed, in a namespace of its name.
"""

import importlib

import gymnasium as gym
from gymnasium.envs import registration

ADAPTERS = {"envpool": "EnvPool", "mjlab": "Mjlab", "playground": "Playground"}
failures: dict[str, str] = {}  # why a namespace is empty


def register(namespace: str) -> None:
    module = f"{__name__}.{namespace}"
    try:
        tasks = importlib.import_module(module).list_tasks()
    except Exception as error:  # one that is missing or broken must not keep the others from use
        failures[namespace] = f'{error}: in the checkout, pip install ".[{namespace}]"'
        return
    for task in tasks:  # gym.register would compare each with all the others
        name, maker = f"{namespace}/{task}", f"{module}:{ADAPTERS[namespace]}"
        spec = registration.EnvSpec(name, vector_entry_point=maker, kwargs={"task": task})
        gym.registry[name] = spec


def check_namespace(namespace: str | None) -> None:
    if namespace in failures:
        raise gym.error.DependencyNotInstalled(failures[namespace])
    gymnasiums_check(namespace)


for each in ADAPTERS:
    register(each)
# Gymnasium has no public way to say why a namespace is missing.
gymnasiums_check = registration._check_namespace_exists
registration._check_namespace_exists = check_namespace  # type: ignore[assignment]
