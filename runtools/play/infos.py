"""The numbers in an env's `info`, read as the scripts read them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from runtools.cli import ToolError

Info = dict[str, float]
SUCCESS_KEYS = "is_success", "success"


def find_holder(info: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """`info` or the dict inside it that has the key, as Isaac Lab's "log" does. Else nothing."""
    if key in info:
        return info
    inner = (find_holder(part, key) for part in info.values() if isinstance(part, Mapping))
    return next(filter(None, inner), {})


def per_env(values: Any, count: int, name: str) -> np.ndarray:
    """One number for each of `count` envs. A lone number stands for all."""
    try:
        array = values.numpy(force=True) if isinstance(values, torch.Tensor) else values
        return np.broadcast_to(np.array(array, float).ravel(), count)
    except (TypeError, ValueError) as error:
        raise ToolError(f"the env's {name} must be one number for each env: {error}") from error


def read_infos(info: Any, keys: Sequence[str], count: int) -> list[Info]:
    """For each env, the numbers that it gives of these keys and of success."""
    if isinstance(info, np.ndarray | list):  # a dict for each env, as in Gymnasium 0.29
        return [read_infos(each, keys, 1)[0] for each in info]
    infos: list[Info] = [{} for _ in range(count)]
    for key in *keys, *SUCCESS_KEYS:
        holder, name = find_holder(info or {}, key), f"info[{key!r}]"
        numbers = per_env(holder.get(key), count, name)
        is_given = per_env(holder.get(f"_{key}", True), count, name) > 0  # Gymnasium's mark
        for env in np.flatnonzero(is_given & ~np.isnan(numbers)):
            infos[env][key] = float(numbers[env])
    return infos
