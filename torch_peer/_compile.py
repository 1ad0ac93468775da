"""Folds a query into a constant under torch.compile."""

import functools
import json
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from _torch_peer import _C
from _torch_peer.errors import PeerError
from _torch_peer.support.arguments import parse_device
from torch_peer import _device
from torch_peer._backends import registry
from torch_peer._torch_private import (
    constant_result,
    exporting_flag,
    graph_break,
    guarded_value,
    is_compiling_for_later,
    is_dynamo_loaded,
    never_traced,
)

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
Devices = tuple[Any, ...] | None
Query = Callable[[Any, Any], Result]

# Stands for a numpy integer or a tensor, whose value Dynamo does not guard on.
_ARRAY = b"array"

#: By the names that saved programs hold, which therefore never change.
_questions: dict[str, Query[Any]] = {}

# False when Python runs it; Dynamo reads it as True.
is_tracing = torch.compiler.is_dynamo_compiling


def question(name: str) -> Callable[[Query[Result]], Query[Result]]:
    """Lets `fold` ask a function by this name. It is given devices and a device type."""

    def register(query: Query[Result]) -> Query[Result]:
        _questions[name] = query
        return query

    return register


def fold(name: str, devices: Devices, device_type: Any = None) -> Any:
    """The answer to a question, which a compiled function holds as a constant."""
    if not is_tracing():
        if torch.compiler.is_exporting():
            return _answer_while_exporting(name, devices, device_type)
        return _ask(name, devices, device_type)
    pinned = None if devices is None else tuple([_pin(device) for device in devices])
    # Reading the generation guards on it, so a new back end or a new veto recompiles.
    result, problem, guard, record = _evaluate(name, pinned, _pin(device_type), registry.generation)
    if problem:
        # With fullgraph this reports the problem; without, Python answers or raises afresh.
        graph_break(problem)
        return torch.compiler.disable(_ask)(name, devices, device_type)
    if guard:
        torch.cuda.current_device()  # Dynamo guards on what this returns
    if record:
        torch.ops.torch_peer.check_answer.default(record)
    return result


def _ask(name: str, devices: Devices, device_type: Any) -> Any:
    return _questions[name](devices, device_type)


def _answer_while_exporting(name: str, devices: Devices, device_type: Any) -> Any:
    """Export without Dynamo runs this as plain Python, and records the operators that it calls."""
    if devices:
        _current_device_to_guard(devices, device_type)
    result = _ask(name, devices, device_type)
    torch.ops.torch_peer.check_answer.default(_record_of(name, devices, device_type, result))
    return result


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
    name: str, devices: Devices, device_type: Any, generation: str
) -> tuple[Any, str, bool, str]:
    """The answer, any problem, whether to guard on the current device, and any record to save."""
    if _ARRAY in (devices or ()):
        problem = "torch_peer: a numpy or tensor index cannot be compiled in: pass an int"
        return None, problem, False, ""
    try:
        guard = bool(devices) and _current_device_to_guard(devices or (), device_type)
        result = _ask(name, devices, device_type)
    except (PeerError, TypeError) as error:
        return None, f"torch_peer: {error}", False, ""
    is_saved = torch.compiler.is_exporting() or is_compiling_for_later()
    return result, "", guard, _record_of(name, devices, device_type, result) if is_saved else ""


# A saved program has no guards that we could use, so it holds an operator that asks again.


def _record_of(name: str, devices: Devices, device_type: Any, result: object) -> str:
    spelled = None if devices is None else [_spelled(device) for device in devices]
    return json.dumps([name, spelled, _spelled(device_type), result])


def _spelled(device: object) -> str | int | None:
    name, index = parse_device(device)
    if name is None:
        return index
    return name if index is None else f"{name}:{index}"


def _check_answer(record: str) -> None:
    _check_in_generation(record, registry.generation)


@functools.lru_cache(maxsize=1024)
def _check_in_generation(record: str, generation: str) -> None:
    name, devices, device_type, saved = json.loads(record)
    about = f"{name}({devices or device_type or ''})"
    remedy = "Compile or export it again here, or ask outside it and pass the answer in"
    if name not in _questions:
        raise PeerError(f"this program was saved with a newer torch_peer, and asks {about}")
    try:
        now = _ask(name, None if devices is None else tuple(devices), device_type)
    except PeerError as error:
        problem = f"this saved program holds an answer to {about}, which cannot be checked"
        raise PeerError(f"{problem}: {error}. {remedy}") from error
    if json.dumps(now) != json.dumps(saved):
        raise PeerError(
            f"this program was saved where {about} was {saved!s:.200}, and here it is "
            f"{now!s:.200}, so it would take the wrong branch. {remedy}"
        )


_C.stay_cold_while(*exporting_flag())
operators = torch.library.Library("torch_peer", "FRAGMENT")
operators.define("check_answer(str record) -> ()")
operators.impl("check_answer", never_traced(_check_answer), "CompositeExplicitAutograd")
torch.fx.node.has_side_effect(torch.ops.torch_peer.check_answer.default)
