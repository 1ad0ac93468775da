"""Folds a question into a constant under torch.compile. The only file that knows Dynamo."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from . import _device
from ._backends import registry
from ._errors import PeerError

Answer = TypeVar("Answer")
Arguments = ParamSpec("Arguments")
Devices = tuple[Any, ...] | None
Question = Callable[[Any, Any], Answer]

# Stands for a numpy integer or a tensor, whose value Dynamo does not guard on.
_ARRAY = b"array"

# False when Python runs it; Dynamo reads it as True.
is_tracing = torch.compiler.is_dynamo_compiling


def answer(question: Question[Answer], devices: Devices, device_type: Any = None) -> Answer:
    """`question(devices, device_type)`, which a compiled function holds as a constant."""
    if not is_tracing():
        if torch.compiler.is_exporting() and devices:
            _current_device_to_guard(devices, device_type)
        return question(devices, device_type)
    pinned = None if devices is None else tuple([_pin(device) for device in devices])
    # Reading the generation guards on it, so registering a back end recompiles.
    result, problem, guard = _evaluate(question, pinned, _pin(device_type), registry.generation)
    if problem:
        # With fullgraph this reports the problem; without, Python answers or raises afresh.
        torch._dynamo.graph_break(msg=problem)
        return torch.compiler.disable(question)(devices, device_type)  # type: ignore[no-any-return]
    if guard:
        torch.cuda.current_device()  # Dynamo guards on what this returns
    return result  # type: ignore[no-any-return]


def untraced(function: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """Keeps Dynamo out of a function whose effects it could optimise away."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Answer:
        may_trace = is_tracing() or "torch._dynamo" in sys.modules
        chosen = torch.compiler.disable(function) if may_trace else function
        return chosen(*arguments, **keywords)

    return call


def _pin(device: Any) -> Any:
    """The argument as a constant."""
    if isinstance(device, torch.device):
        index = device.index
        return device.type if index is None else f"{device.type}:{_fixed(index)}"
    if isinstance(device, torch.cuda.device):
        return f"cuda:{_fixed(device.idx)}"
    if isinstance(device, torch.xpu.device):
        return "xpu" if device.idx == -1 else f"xpu:{_fixed(device.idx)}"
    if device is None or isinstance(device, (str, bool, float)):
        return device
    if not isinstance(device, int) and hasattr(device, "dtype"):
        return _ARRAY
    return _fixed(device if isinstance(device, int) else operator.index(device))


def _fixed(index: int) -> Any:
    """Specialises a dynamic int, and guards on it. operator.index leaves a node in torch 2.16."""
    return torch.fx.experimental.symbolic_shapes.guard_scalar(index)


def _current_device_to_guard(devices: tuple[Any, ...], device_type: Any) -> bool:
    """Whether the answer depends on the current device. Raises if no guard could watch that."""
    name = _device.current_device_type(devices, device_type)
    if name is None:
        return False
    if torch.compiler.is_exporting() or not registry.backend_for(name).follows_torch_cuda:
        raise PeerError(
            f"the current {name} device cannot be compiled in, because the program would not "
            "notice when it changes: pass an explicit index, such as tensor.device"
        )
    return True


def _evaluate(
    question: Question[Any], devices: Devices, device_type: Any, generation: str
) -> tuple[Any, str, bool]:
    if _ARRAY in (devices or ()):
        return None, "torch_peer: a numpy or tensor index cannot be compiled in: pass an int", False
    try:
        guard = bool(devices) and _current_device_to_guard(devices or (), device_type)
        return question(devices, device_type), "", guard
    except (PeerError, TypeError) as error:
        return None, f"torch_peer: {error}", False


# What torch.compiler.assume_constant_result does, without its two-second import of Dynamo.
_evaluate._dynamo_marked_constant = True  # type: ignore[attr-defined]
