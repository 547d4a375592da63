"""Videos of episodes, also without a display."""

import math
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from runtools.cli import ToolError, need

PROBE = "import mujoco; mujoco.MjrContext(mujoco.MjModel.from_xml_string('<mujoco/>'), 100)"
PROBE = PROBE.replace("; ", "; context = mujoco.GLContext(8, 8); context.make_current(); ")


def has_display() -> bool:
    return sys.platform != "linux" or bool({"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ))


def choose_backend() -> None:
    """Each one is tried in a process of its own: MuJoCo keeps the first that it imports."""
    if has_display() or "MUJOCO_GL" in os.environ:
        return
    for backend in "egl", "osmesa":
        variables = os.environ | {"MUJOCO_GL": backend}
        probe = subprocess.run([sys.executable, "-c", PROBE], env=variables, capture_output=True)
        if probe.returncode == 0:
            os.environ["MUJOCO_GL"] = backend
            return


def follow_the_robot(env: Any) -> None:
    """Gymnasium 1.4 films from a camera that stands still, and the robot runs out of view."""
    own_choice = {"camera_id", "camera_name", "default_camera_config"} & set(env.spec.kwargs)
    if hasattr(env.unwrapped, "mujoco_renderer") and not own_choice:
        renderer = env.unwrapped.mujoco_renderer
        with suppress(KeyError):
            renderer.camera_id = renderer.model.camera("track").id


class Video:
    """Takes a frame at some of the steps, so that it plays in real time at 25 a second or fewer."""

    def __init__(self, path: Path, env: gym.Env, seconds: int, height: int) -> None:
        follow_the_robot(env)
        self.env, self.seconds, self.height = env, seconds, height
        self.steps = self.frames = 0
        self.rate = env.metadata.get("render_fps", 30)
        self.frame_ms = 10 * math.ceil(100 / min(self.rate, 25))  # a GIF counts in hundredths
        self.image, imageio = need("PIL.Image", "video"), need("imageio.v2", "video")
        if path.suffix.lower() == ".gif":
            self.writer = imageio.get_writer(path, duration=self.frame_ms, loop=0)
        else:
            need("imageio_ffmpeg", "video")
            self.writer = imageio.get_writer(path, fps=1000 / self.frame_ms, macro_block_size=2)

    def step(self) -> None:
        if self.frames * self.frame_ms <= 1000 * self.steps / self.rate < 1000 * self.seconds:
            frame = self.image.fromarray(self.render())
            size = 2 * round(self.height * frame.width / frame.height / 2), self.height
            self.writer.append_data(np.asarray(frame.resize(size, self.image.LANCZOS)))
            self.frames += 1
        self.steps += 1

    def render(self) -> Any:
        drawn_by_mujoco = hasattr(self.env.unwrapped, "mujoco_renderer")
        if drawn_by_mujoco and not has_display() and "MUJOCO_GL" not in os.environ:
            raise ToolError("--video needs OpenGL without a display: apt install libosmesa6")
        try:
            frame = self.env.render()
        except Exception as error:
            raise ToolError(f"the env cannot draw itself: {error!r}") from error
        if isinstance(self.env, gym.vector.VectorEnv) and frame is not None:
            frame = frame[0]  # of the first env
        if frame is None:
            raise ToolError("the env draws no frames for --video")
        return frame

    def close(self) -> None:
        self.writer.close()
