"""Batched simulators as Gymnasium VectorEnvs: --env_id runtools.sims:envpool/HalfCheetah-v4

Importing this registers the tasks of each simulator that is installed, in a namespace of its name.
"""

import importlib.util
import warnings

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

ADAPTERS = {  # each namespace's package and class
    "envpool": ("envpool", "EnvPool"),
    "mjlab": ("mjlab", "Mjlab"),
    "playground": ("mujoco_playground", "Playground"),
}


def register(namespace: str) -> None:
    (package, adapter), module = ADAPTERS[namespace], f"{__name__}.{namespace}"
    if not importlib.util.find_spec(package):
        return  # Gymnasium then asks whether the namespace's package is installed
    try:
        tasks = importlib.import_module(module).list_tasks()
    except Exception as error:  # one that is broken must not keep the others from use
        warnings.warn(f"{package} is installed, and cannot be imported: {error!r}", stacklevel=2)
        return
    device = {} if namespace == "envpool" else {"device": "auto"}  # which --no_cuda replaces
    for task in tasks:  # gym.register would compare each with all the others
        name, maker = f"{namespace}/{task}", f"{module}:{adapter}"
        gym.registry[name] = EnvSpec(name, vector_entry_point=maker, kwargs={"task": task} | device)


for each in ADAPTERS:
    register(each)
