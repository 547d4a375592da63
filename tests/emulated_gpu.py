"""A second device made of CPU memory, for testing the CUDA paths where there is no GPU.

A tensor is "on the GPU" if its storage carries a mark. Such tensors obey CUDA's rules: they do not
mix with host tensors, NumPy cannot read them, a forked child cannot use them, and they have their
own random stream. A graph is a list of kernels that is run again on the same memory, without the
Python around them. What a non_blocking copy brings to the host is NaN until the host has waited.
The arithmetic is the CPU's: docs/runs.md says what that leaves untested.
"""

import os
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch._dynamo  # optimisers import it when first made, and it must not see the stand-ins
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HAS_GPU = torch.cuda.is_available()
emulated_only = pytest.mark.skipif(HAS_GPU, reason="it asks the emulator")
aten = torch.ops.aten
ATTRIBUTES = {"device": torch.device("cuda", 0), "is_cuda": True}


def tensors_in(*things):
    return [leaf for leaf in tree_leaves(things) if isinstance(leaf, Tensor)]


def is_marked(tensor):
    return getattr(tensor.untyped_storage(), "on_emulated_gpu", False)


def is_cpu(tensor):
    return not is_marked(tensor)


def mark(result, on_gpu=True):
    for tensor in tensors_in(result):
        tensor.untyped_storage().on_emulated_gpu = on_gpu
    return result


@contextmanager
def unobserved():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


class Device:
    """The state of the emulated GPU, and what has been asked of it."""

    def __init__(self):
        self.owner, self.generator = os.getpid(), torch.Generator()
        self.waits = self.replays = self.captures = 0
        self.in_flight = []  # host tensors, each with the values that are on their way to it
        self.recording = None  # the graph that is being captured
        self.is_current = False  # whether a tensor made from nothing is made here

    def wait(self, cause, copies=None):
        """The host needs a result, so it would wait for queued kernels, and for these copies."""
        self.forbid_in_a_capture(cause)
        self.waits += 1
        with unobserved():
            for tensor, values in self.in_flight if copies is None else copies:
                tensor.copy_(values)
        self.in_flight = [] if copies is None else self.in_flight[len(copies) :]

    def forbid_in_a_capture(self, cause):
        if self.recording:
            raise RuntimeError(f"{cause} is not permitted while a CUDA graph is captured")

    def copy(self, non_blocking):
        (self.forbid_in_a_capture if non_blocking else self.wait)("a copy between devices")

    def transfer(self, tensor, to_gpu, non_blocking=False):
        if is_marked(tensor) == to_gpu:
            return tensor
        self.copy(non_blocking)
        with unobserved():
            moved = mark(tensor.clone(), to_gpu)
            if non_blocking and not to_gpu:
                self.in_flight.append((moved, moved.clone()))
                moved.fill_(torch.nan)
            return moved

    def launch(self, kernel, args, kwargs):
        if torch.Tag.nondeterministic_seeded not in kernel.tags:
            return kernel(*args, **kwargs)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.generator.get_state())
            result = kernel(*args, **kwargs)
            self.generator.set_state(torch.get_rng_state())
        return result


class Placement(TorchFunctionMode):
    """What Python sees: where a tensor is, and the calls that make or move one."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        on_gpu = any(map(is_marked, tensors_in(args, kwargs)))
        if name == "__get__" and on_gpu and function.__self__.__name__ in ATTRIBUTES:
            return ATTRIBUTES[function.__self__.__name__]
        if name == "__deepcopy__" and on_gpu:
            return args[0].detach().clone()
        if name == "cpu":
            return self.device.transfer(args[0], False)
        if name == "to":
            return self.to(*args, **kwargs)
        if name in ("numpy", "__array__", "__reduce_ex__", "tolist") and on_gpu:
            if name != "tolist" and not kwargs.get("force"):
                raise TypeError(f"{name} cannot read a tensor on cuda:0")
            return function(self.device.transfer(args[0], False), *args[1:], **kwargs)
        if kwargs.get("device") is not None and name != "_parse_to":
            on_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
            if name in ("tensor", "as_tensor"):
                return self.device.transfer(function(*args, **kwargs), on_gpu)
        before, self.device.is_current = self.device.is_current, on_gpu
        try:  # tensors that C++ makes on the way go where the inputs are
            return function(*args, **kwargs)
        finally:
            self.device.is_current = before

    def to(self, tensor, *args, copy=False, **kwargs):
        place, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if like := tensors_in(args):
            to_gpu = is_marked(like[0])
        else:
            to_gpu = place.type == "cuda" if place else is_marked(tensor)
        moved = self.device.transfer(tensor, to_gpu, non_blocking)
        return moved.to(dtype or tensor.dtype, copy=copy)


class Kernels(TorchDispatchMode):
    """What the device sees: each kernel, those of the backward pass too."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        device, kwargs = self.device, kwargs or {}
        with torch._C.DisableTorchFunction():
            inputs = tensors_in(args, kwargs)
            on_gpu = any(map(is_marked, inputs)) if inputs else device.is_current
            if not on_gpu or kernel.is_view or kernel.namespace != "aten":
                return kernel(*args, **kwargs)
            written = written_by(kernel, args, kwargs)
            self.check(kernel, args, inputs, written)
            if device.recording:
                undeclared = (
                    tensors_in(args[3:5]) if kernel is aten.native_batch_norm.default else []
                )
                device.recording.overwritten += [(x, x.clone()) for x in written + undeclared]
            result = device.launch(kernel, args, kwargs)
            made = [] if written else tensors_in(mark(result))
            if device.recording:
                device.recording.kernels.append((kernel, args, kwargs, made))
            return result

    def check(self, kernel, args, inputs, written):
        if os.getpid() != self.device.owner:
            raise RuntimeError("CUDA cannot be used in a forked child")
        on_host = [tensor for tensor in inputs if not is_marked(tensor)]
        if on_host and kernel is aten.copy_.default:
            self.device.copy(non_blocking=is_marked(args[0]) and any(args[2:]))
        elif on_host and kernel is aten.index.Tensor and is_marked(args[0]):
            self.device.copy(non_blocking=False)  # of the indices
        elif any(tensor.ndim for tensor in on_host) or not all(map(is_marked, written)):
            raise RuntimeError(f"{kernel} got tensors on two devices, cuda:0 and cpu")
        if kernel is aten.index.Tensor:  # only a mask makes its size depend on values
            reads_values = any(index.dtype == torch.bool for index in inputs[1:])
        else:
            tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
            reads_values = any(tag in kernel.tags for tag in tags)
        if reads_values:
            self.device.wait(kernel)


def written_by(kernel, args, kwargs):
    declared = kernel._schema.arguments
    given = {argument.name: value for argument, value in zip(declared, args, strict=False)} | kwargs
    changed = [each.name for each in declared if each.alias_info and each.alias_info.is_write]
    return tensors_in([given.get(name) for name in changed])


class Graph:
    def __init__(self, device):
        self.device, self.kernels, self.overwritten = device, [], []

    @contextmanager
    def capture(self, stream=None, capture_error_mode=None):
        """On a GPU nothing runs during a capture, so here all that ran is undone."""
        self.device.wait("a capture")
        self.device.captures += 1
        self.device.recording, state = self, self.device.generator.get_state()
        try:
            yield
        finally:
            self.device.recording = None
        self.device.generator.set_state(state)
        with unobserved():
            for tensor, before in reversed(self.overwritten):
                tensor.data.copy_(before)

    def replay(self):
        self.device.replays += 1
        with unobserved():
            for kernel, args, kwargs, made in self.kernels:
                results = tensors_in(self.device.launch(kernel, args, kwargs))
                for recorded, result in zip(made, results, strict=False):
                    recorded.data.copy_(result)


class Stream:
    def __init__(self, device):
        self.device = device

    def is_capturing(self):
        return bool(self.device.recording)

    def wait_stream(self, other):
        """Kernels run at once here, so there is nothing to wait for."""


class Event:
    def __init__(self, device):
        self.device, self.copies = device, []

    def record(self):
        self.copies = list(self.device.in_flight)

    def synchronize(self):
        waiting = [id(each) for each in self.device.in_flight]
        self.device.wait("an event", [each for each in self.copies if id(each) in waiting])


@contextmanager
def emulate():
    device = Device()
    stand_ins = {
        "is_available": lambda: True,
        "_lazy_init": lambda: None,  # a CUDA build looks for a driver on seeing the word cuda
        "get_device_name": lambda: "emulated",
        "manual_seed_all": device.generator.manual_seed,
        "get_rng_state": device.generator.get_state,
        "set_rng_state": device.generator.set_state,
        "CUDAGraph": lambda: Graph(device),
        "graph": Graph.capture,
        "Stream": lambda: Stream(device),
        "Event": lambda: Event(device),
        "current_stream": lambda: Stream(device),
        "stream": nullcontext,
    }
    optimizer, method = torch.optim.Optimizer, "_group_tensors_by_device_and_dtype"
    true_groups = getattr(optimizer, method)

    def groups(lists, with_indices=False):  # C++ sees through the marks
        found = true_groups(lists, with_indices).items()
        return {(group[0][0][0].device, dtype): group for (_, dtype), group in found}

    with pytest.MonkeyPatch.context() as patch, Placement(device), Kernels(device):
        for name, stand_in in stand_ins.items():
            patch.setattr(torch.cuda, name, stand_in)
        patch.setattr(torch.accelerator, "current_stream", stand_ins["current_stream"])
        patch.setattr(Tensor, "is_cpu", property(is_cpu), raising=False)  # also in a dispatch mode
        patch.setattr(optimizer, method, staticmethod(groups))
        patch.setattr(torch.nn.utils.clip_grad, method, groups)
        yield device
