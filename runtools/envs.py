"""Making a policy's env."""

import difflib
import os
import re
import sys
import warnings
from typing import Any

import gymnasium as gym

from runtools.cli import ToolError


def make_env(env_id: str, **options: Any) -> gym.Env:
    import mujoco  # only now, because importing it fixes the OpenGL backend

    mujoco.set_mju_user_warning(warnings.warn)  # its own handler writes MUJOCO_LOG.TXT
    if not env_id:
        raise ToolError("the policy file names no env: give --env_id")
    if ":" in env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if env_id not in gym.registry:
        env_id = {known.lower(): known for known in gym.registry}.get(env_id.lower(), env_id)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")
            return gym.make(env_id, **{"disable_env_checker": True} | options)
    except Exception as error:
        name = env_id.rpartition(":")[2]
        if re.match(r"Fetch|Hand[A-Z]|\w+Maze_", name) and "gymnasium_robotics" not in sys.modules:
            advice = f"pip install gymnasium-robotics, and write gymnasium_robotics:{name}"
            raise ToolError(f"cannot make {env_id}: {advice}") from error
        nearest = difflib.get_close_matches(name, gym.registry, n=1)
        unknown = isinstance(error, gym.error.UnregisteredEnv) and nearest
        cause = f"did you mean {nearest[0]}?" if unknown else f"{type(error).__name__}: {error}"
        raise ToolError(f"cannot make {env_id}: {cause}") from error
