"""A run's own copy of its script, for an agent or an env that an edit has changed.

This runs code from the run folder, so it is used only where the user asks for it.
"""

import io
import json
import logging
import sys
import types
import warnings
from contextlib import closing, redirect_stdout
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runtools.cli import ToolError, need
from runtools.own_files import OwnFiles, run_folder_of


def import_script(file: Path) -> Any:
    """Under a name of its own, and without a __pycache__ in the run folder."""
    module = types.ModuleType(file.stem.replace("-", "_"))
    module.__file__, sys.modules[module.__name__] = str(file), module
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


class ScriptAgent:
    """The agent of a policy file or checkpoint, rebuilt by the script that trained it."""

    draw_noise: Any

    def __init__(self, file: Path, content: dict[str, Any]) -> None:
        folder = run_folder_of(file)
        try:
            config = json.loads((folder / "config.json").read_bytes())
            source = folder / Path(content.get("script", config["script"])).name
            source.stat()
        except (OSError, ValueError, KeyError) as error:
            raise ToolError(f"--use_script needs the run folder of {file}: {error}") from error
        self.script = script = import_script(source)
        stored = config["args"] | {"run_dir": str(folder), "resume": True, "stochastic_eval": False}
        own = OwnFiles(folder, content.get("env", config.get("env", {})))
        stored["env_kwargs"] = own.with_models(stored["env_kwargs"])
        if not own.modules_are_copied():
            own.find_module(stored["env_id"])
        elif own.originals:
            sys.path.insert(0, str(own.copies.resolve()))
        known = {x.name: stored[x.name] for x in fields(script.Args) if x.name in stored}
        values = {name: tuple(x) if isinstance(x, list) else x for name, x in known.items()}
        try:
            self.args = script.Args(**values)
            with closing(script.Env(self.args)) as self.env, torch.random.fork_rng(devices=[]):
                self.agent = script.Agent(self.args, self.env)
            script.restore(self.agent, content["agent"], file)
        except script.RunError as error:
            raise ToolError(str(error)) from error
        layout, space = getattr(self.agent, "layout", None), self.env.action_space  # PPO has one
        self.heads = getattr(layout, "heads", None) or [
            {"kind": "clip", "key": None, "low": space.low, "high": space.high}
        ]
        views = [module for module in self.agent.modules() if type(module).__name__ == "ActorView"]
        self.inputs: dict[str, int] = views[0].sizes if views else {}
        self.columns = views[0].columns if self.inputs else torch.arange(self.env.obs_size)
        self.memory_size = getattr(self.agent, "memory_size", 0)  # the end of inputs and outputs
        if script.FORMAT == 1:
            self.take_policy_class(content)
            return
        self.noise_size, self.policy = self.env.action_size, self.play
        self.draw_noise = layout.draw_noise if layout else self.draw_gaussian_noise
        self.description = script.map_arrays(content, script.to_numpy)
        self.agent.eval()

    def take_policy_class(self, content: dict[str, Any]) -> None:
        """The scripts in run folders of format 1 act through a class of their own."""
        self.agent.has_twin = content.get("has_twin", "networks" in content)
        self.policy = self.script.Policy(self.agent)
        self.noise_size = getattr(self.policy, "noise_size", 0)
        self.draw_noise = getattr(self.policy, "draw_noise", None)

    def play(self, obs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """As the run's evaluations did."""
        noise = np.zeros((1, self.noise_size), np.float32) if noise is None else noise
        if "networks" in self.description:
            return self.script.act_in_numpy(self.description, obs, noise)
        return self.script.act_in_torch(self.agent, obs, noise)

    def draw_gaussian_noise(self, count: int) -> np.ndarray:
        return torch.randn(count, self.noise_size).numpy()

    @property
    def can_sample(self) -> bool:
        return self.script.ALGORITHM in ("spo", "ppo", "sac") and self.draw_noise is not None

    def make_env(self, env_id: str, count: int, /, **options: Any) -> Any:
        try:
            args = replace(self.args, env_id=env_id, env_kwargs=options)
            return self.script.make_env(args, *([count] if self.script.FORMAT > 1 else []))
        except self.script.RunError as error:
            raise ToolError(str(error)) from error

    def act(self, seen: np.ndarray, generator: torch.Generator | None) -> Any:
        obs = np.zeros(self.env.obs_size, np.float32)  # what is hidden from the actor is 0
        obs[self.columns.numpy()] = seen
        noise = []
        if generator is not None:
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(generator.get_state())
                noise.append(np.asarray(self.draw_noise(1)))
                generator.set_state(torch.get_rng_state())
        return self.script.to_env_action(self.env.action_space, self.policy(obs[None], *noise)[0])

    def unwrap(self, action: np.ndarray) -> Any:
        """The task's own action, from one that carries a memory."""
        return self.script.to_env_action(self.env.env.task_actions, action[: -self.memory_size])

    def to_onnx(self) -> bytes:
        need("onnxscript", "onnx")
        if not hasattr(self.agent, "act"):
            raise ToolError("--export with --use_script needs a script that has Agent.act")
        names = ["choice" if head["kind"] == "argmax" else "action" for head in self.heads]
        sizes = {"observation": len(self.columns) - self.memory_size}
        if self.memory_size:
            sizes["memory"] = self.memory_size
            names.append("next_memory")
        options: dict[str, Any] = {"input_names": list(sizes), "output_names": names}
        options |= {"dynamic_shapes": [{0: "batch"}] * len(sizes), "verbose": False}
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists what it will not need
        examples = tuple(torch.zeros(2, size) for size in sizes.values())
        try:
            with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
                program: Any = torch.onnx.export(Deployed(self).eval(), examples, **options)
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise ToolError(f"torch cannot export this Agent.act: {cause}") from error
        return program.model_proto.SerializeToString()


class Deployed(torch.nn.Module):
    """From observations to the env's actions, all in torch."""

    def __init__(self, source: ScriptAgent) -> None:
        super().__init__()
        self.agent, self.heads = source.agent, source.heads
        self.noise_size, self.memory_size = source.noise_size, source.memory_size
        self.size, self.columns = source.env.obs_size, source.columns if source.inputs else None
        self.stretches = source.script.ALGORITHM in ("sac", "td3")

    def forward(self, obs: torch.Tensor, memory: torch.Tensor | None = None) -> list[torch.Tensor]:
        if memory is not None:
            obs = torch.cat([obs, memory], 1)
        if self.columns is not None:
            obs = obs.new_zeros(obs.shape[0], self.size).index_copy(1, self.columns, obs)
        noise = [obs.new_zeros(obs.shape[0], self.noise_size)] if self.noise_size else []
        outputs, results = self.agent.act(obs, *noise), []
        outputs, next_memory = outputs.split(
            [outputs.shape[1] - self.memory_size, self.memory_size], 1
        )
        for head in self.heads:
            if head["kind"] == "argmax":
                logits = outputs[:, -sum(head["sizes"]) :].split(head["sizes"], 1)
                picks = torch.stack([each.argmax(1) for each in logits], 1)
                results.append(picks + torch.tensor(head["start"].ravel().tolist()))
            else:
                low, high = (torch.tensor(head[end].ravel().tolist()) for end in ("low", "high"))
                action = outputs[:, : len(low)]
                action = low + (action + 1) / 2 * (high - low) if self.stretches else action
                results.append(action.clamp(low, high))
        return results if memory is None else [*results, next_memory]
