"""A policy as an ONNX graph, with its normaliser and bounds."""

import json
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from runtools.cli import ToolError, need
from runtools.policy import Policy, ScriptPolicy, count_outputs


class Graph:
    """Collects nodes. An input is the name of an earlier output, or an array."""

    def __init__(self) -> None:
        self.onnx = need("onnx", "onnx")
        self.nodes: list[Any] = []

    def add(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = name or f"{operator}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, names, [name], **attributes))
        return name

    def constant(self, values: Any) -> str:
        array = np.asarray(values)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self.add("Constant", value=self.onnx.numpy_helper.from_array(array))

    def network(self, network: dict[str, Any]) -> str:
        x = self.add("Div", self.add("Sub", "observation", network["mean"]), network["std"])
        x = self.add("Clip", x, -network["clip"], network["clip"])
        for layer in network["layers"]:
            if layer["kind"] == "linear":
                x = self.add("Gemm", x, layer["weight"], layer["bias"], transB=1)
            elif layer["kind"] == "silu":
                x = self.add("Mul", x, self.add("Sigmoid", x))
            else:
                x = self.add(layer["kind"].capitalize(), x)
        return x

    def head(self, head: dict[str, Any], outputs: str, start: int) -> Any:
        """Add one head, and return the description of its output."""
        describe, types = self.onnx.helper.make_tensor_value_info, self.onnx.TensorProto
        if head["kind"] == "argmax":
            picks = []
            for size in head["sizes"]:
                logits = self.add("Slice", outputs, [start], [start := start + size], [1])
                picks.append(self.add("ArgMax", logits, axis=1))
            self.add(
                "Add", self.add("Concat", *picks, axis=1), head["start"].ravel(), name="choice"
            )
            return describe("choice", types.INT64, ["batch", len(picks)])
        low, high = head["low"].ravel(), head["high"].ravel()
        x = self.add("Slice", outputs, [start], [start + len(low)], [1])
        if head["kind"] == "squash":
            x = self.add(
                "Add", self.add("Mul", self.add("Tanh", x), (high - low) / 2), (high + low) / 2
            )
        self.add("Min", self.add("Max", x, low), high, name="action")
        return describe("action", types.FLOAT, ["batch", len(low)])


def build(policy: Policy) -> bytes:
    if isinstance(policy, ScriptPolicy):
        return policy.source.to_onnx()
    graph = Graph()
    outputs = graph.network(policy.networks[0])
    if policy.gate:
        picked = graph.add("ArgMax", graph.network(policy.gate), axis=1)
        for index, network in enumerate(policy.networks[1:], 1):
            outputs = graph.add(
                "Where", graph.add("Equal", picked, index), graph.network(network), outputs
            )
    starts = np.cumsum([0, *map(count_outputs, policy.heads)])
    results = [
        graph.head(head, outputs, start) for head, start in zip(policy.heads, starts, strict=False)
    ]
    helper, shape = graph.onnx.helper, ["batch", policy.obs_size]
    observation = helper.make_tensor_value_info("observation", graph.onnx.TensorProto.FLOAT, shape)
    whole = helper.make_graph(graph.nodes, policy.env_id or "policy", [observation], results)
    model = helper.make_model(whole, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()


def memory_size(policy: Policy) -> int:
    return policy.source.memory_size if isinstance(policy, ScriptPolicy) else 0


def with_metadata(serialized: bytes, policy: Policy, env: Any) -> bytes:
    """What a robot's program must know, each value as JSON. A bound that is infinite is null."""
    onnx, inputs = need("onnx", "onnx"), dict(policy.inputs or entries(policy))
    if memory_size(policy):  # which is an input of its own
        del inputs["memory"]
    about = {"observation_names": list(inputs), "observation_sizes": list(inputs.values())}
    for head in policy.heads:
        about |= {f"action_{end}": head[end].ravel().tolist() for end in {"low", "high"} & {*head}}
    about |= describe_env(env.unwrapped, list(inputs))
    model = onnx.load_model_from_string(serialized)
    texts = {key: json.dumps(without_infinity(about[key])) for key in sorted(about)}
    onnx.helper.set_model_props(model, texts)
    return model.SerializeToString()


def describe_env(env: Any, inputs: list[str]) -> dict[str, Any]:
    if not hasattr(env, "describe_robot"):
        return {"control_period": env.dt} if isinstance(getattr(env, "dt", None), float) else {}
    about = env.describe_robot() | {"control_period": 1 / env.metadata["render_fps"]}
    is_of_its_actor = inputs == env.metadata.get("actor_obs")  # else its terms are not the inputs
    return {key: x for key, x in about.items() if is_of_its_actor or "observation" not in key}


def without_infinity(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [without_infinity(each) for each in value]
    return None if isinstance(value, float) and abs(value) > 1e38 else value


def entries(policy: Policy) -> dict[str, int]:
    if isinstance(space := policy.observation_space, gym.spaces.Dict):
        return {key: gym.spaces.flatdim(part) for key, part in space.items()}
    return {"observation": policy.obs_size}


def export(policy: Policy, env: Any, path: Path, observations: list[Any]) -> None:
    """Write the graph, once ONNX Runtime has given the policy's actions on these observations."""
    model, runtime = with_metadata(build(policy), policy, env), need("onnxruntime", "onnx")
    session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
    rows = np.array([policy.flatten(obs) for obs in observations])
    actions, inputs, memories = [policy(obs) for obs in observations], {"observation": rows}, []
    if size := memory_size(policy):  # its env takes the memory with each action
        inputs = {"observation": rows[:, :-size], "memory": rows[:, -size:]}
        memories = [[action[-size:] for action in actions]]
        actions = [policy.source.unwrap(action) for action in actions]  # type: ignore[attr-defined]
    by_head = [
        [np.ravel(each if head["key"] is None else each[head["key"]]) for each in actions]
        for head in policy.heads
    ]
    for ours, computed in zip(by_head + memories, session.run(None, inputs), strict=True):
        agrees = np.isclose(computed, ours, rtol=1e-3, atol=1e-3).all(1)
        if agrees.mean() < 0.99:  # rounding may tip a near-tie between choices or experts
            raise ToolError(f"ONNX Runtime acts differently on {np.sum(~agrees)} observations")
    path.write_bytes(model)
