"""Folds a query into a constant under torch.compile."""

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from _torch_peer.errors import PeerError, PeerWarning

from . import _device
from ._backends import registry
from ._torch_private import (
    constant_result,
    graph_break,
    guarded_value,
    is_compiling_for_later,
    is_dynamo_loaded,
)

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
Devices = tuple[Any, ...] | None
Query = Callable[[Any, Any], Result]

# Stands for a numpy integer or a tensor, whose value Dynamo does not guard on.
_ARRAY = b"array"

_SAVED = (
    "torch_peer: this function is being compiled to be saved, with the answers of this machine and "
    "mask as constants, and torch will not check them when it is loaded. Load it only on a like "
    "machine, or ask outside the function and pass the answer in"
)

# False when Python runs it; Dynamo reads it as True.
is_tracing = torch.compiler.is_dynamo_compiling


def fold(query: Query[Result], devices: Devices, device_type: Any = None) -> Result:
    """`query(devices, device_type)`, which a compiled function holds as a constant."""
    if not is_tracing():
        if torch.compiler.is_exporting() and devices:
            _current_device_to_guard(devices, device_type)
        return query(devices, device_type)
    pinned = None if devices is None else tuple([_pin(device) for device in devices])
    # Reading the generation guards on it, so registering a back end recompiles.
    result, problem, guard = _evaluate(query, pinned, _pin(device_type), registry.generation)
    if problem:
        # With fullgraph this reports the problem; without, Python answers or raises afresh.
        graph_break(problem)
        return torch.compiler.disable(query)(devices, device_type)  # type: ignore[no-any-return]
    if guard:
        torch.cuda.current_device()  # Dynamo guards on what this returns
    return result  # type: ignore[no-any-return]


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keeps Dynamo out of a function whose effects it could optimise away."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        may_trace = is_tracing() or is_dynamo_loaded()
        chosen = torch.compiler.disable(function) if may_trace else function
        return chosen(*arguments, **keywords)

    return call


def _pin(device: Any) -> Any:
    """The argument as a constant."""
    if isinstance(device, torch.device):
        index = device.index
        return device.type if index is None else f"{device.type}:{guarded_value(index)}"
    if isinstance(device, torch.cuda.device):
        return f"cuda:{guarded_value(device.idx)}"
    if isinstance(device, torch.xpu.device):
        return "xpu" if device.idx == -1 else f"xpu:{guarded_value(device.idx)}"
    if device is None or isinstance(device, (str, bool, float)):
        return device
    if not isinstance(device, int) and hasattr(device, "dtype"):
        return _ARRAY
    return guarded_value(device if isinstance(device, int) else operator.index(device))


def _current_device_to_guard(devices: tuple[Any, ...], device_type: Any) -> bool:
    """Whether the answer depends on the current device. Raises if no guard could watch that."""
    name = _device.current_device_type(devices, device_type)
    if name is None:
        return False
    if torch.compiler.is_exporting() or not registry.backend_for(name).has_guarded_current_device:
        raise PeerError(
            f"the current {name} device cannot be compiled in, because the program would not "
            "notice when it changes: pass an explicit index, such as tensor.device"
        )
    return True


@constant_result
def _evaluate(
    query: Query[Any], devices: Devices, device_type: Any, generation: str
) -> tuple[Any, str, bool]:
    if _ARRAY in (devices or ()):
        return None, "torch_peer: a numpy or tensor index cannot be compiled in: pass an int", False
    try:
        guard = bool(devices) and _current_device_to_guard(devices or (), device_type)
        result = query(devices, device_type)
    except (PeerError, TypeError) as error:
        return None, f"torch_peer: {error}", False
    if is_compiling_for_later():
        warnings.warn(_SAVED, PeerWarning, stacklevel=1)
    return result, "", guard
