"""Making a policy's env."""

import difflib
import filecmp
import importlib.util
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym

from runtools.cli import ToolError

USE_SCRIPT = "add --use_script (in Python, use_script=True), which runs the run folder's own code"
PACKAGES = [
    (r"Fetch|Hand[A-Z]|\w+Maze_", "gymnasium_robotics", "gymnasium-robotics"),
    (r"dm_control/", "shimmy", '"shimmy[dm-control]" "mujoco<3.12"'),
]


def make_env(env_id: str, **options: Any) -> gym.Env:
    import mujoco  # only now, because importing it fixes the OpenGL backend

    mujoco.set_mju_user_warning(warnings.warn)  # its own handler writes MUJOCO_LOG.TXT
    if not env_id:
        raise ToolError("the policy file names no env: give --env_id")
    if ":" in env_id:
        look_in(os.getcwd())
    if env_id not in gym.registry:
        env_id = {known.lower(): known for known in gym.registry}.get(env_id.lower(), env_id)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")
            return gym.make(env_id, **{"disable_env_checker": True} | options)
    except Exception as error:
        name = env_id.rpartition(":")[2]
        for pattern, module, packages in PACKAGES:
            if re.match(pattern, name) and module not in sys.modules:
                advice = f"pip install {packages}, and write {module}:{name}"
                raise ToolError(f"cannot make {env_id}: {advice}") from error
        nearest = difflib.get_close_matches(name, gym.registry, n=1)
        unknown = isinstance(error, gym.error.UnregisteredEnv) and nearest
        cause = f"did you mean {nearest[0]}?" if unknown else f"{type(error).__name__}: {error}"
        raise ToolError(f"cannot make {env_id}: {cause}") from error


class OwnFiles:
    """A user's module and model files: where they were, and their copies in the run folder."""

    def __init__(self, policy_file: Path, record: dict[str, Any]) -> None:
        self.run = run_folder_of(policy_file)
        self.copies = self.run / Path(record.get("folder", "")).name
        self.originals = {place: Path(file) for place, file in record.get("files", {}).items()}

    def with_models(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Each model as it was in the run: the original if unchanged, for its meshes."""
        found = dict(kwargs)
        for key in kwargs:
            if places := [place for place in self.originals if place.startswith(f"{key}.files/")]:
                pairs = [(self.originals[place], self.copies / place) for place in places]
                original, copy = pairs[0]
                is_same = all(
                    a.is_file() and b.is_file() and filecmp.cmp(a, b, False) for a, b in pairs
                )
                if best := [
                    x for x in ([original] if is_same else [copy, original]) if x.is_file()
                ]:
                    found[key] = str(best[0].resolve())
        return found

    def find_module(self, env_id: str) -> None:
        """Let Python look where the module was, which must not be inside the run folder."""
        name = env_id.rpartition(":")[0].partition(".")[0]
        for place, original in self.originals.items():
            if name and re.match(rf"{re.escape(name)}(\.py$|/)", place):
                home = original.parents[place.count("/")]
                look_in(os.getcwd())
                is_inside = home.resolve().is_relative_to(self.run.resolve())
                if original.is_file() and not (is_inside and (self.run / "config.json").exists()):
                    look_in(str(home))
                if not importlib.util.find_spec(name):
                    raise ToolError(f"{original} is gone, but the run has a copy: {USE_SCRIPT}")
                return


def run_folder_of(file: Path) -> Path:
    return file.parent.parent if file.parent.name == "policies" else file.parent


def look_in(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
