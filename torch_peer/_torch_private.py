"""Every private name of torch's that we use. When a new torch breaks us, look here first."""

import inspect
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def is_built_for(device_type: str) -> bool:
    return bool(getattr(getattr(torch, device_type), "_is_compiled", lambda: True)())


def is_in_bad_fork(device_type: str) -> bool:
    return bool(getattr(torch, device_type)._is_in_bad_fork())


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def graph_break(message: str) -> None:
    torch._dynamo.graph_break(msg=message)


def constant_result(function: Function) -> Function:
    """What torch.compiler.assume_constant_result does, without its slow import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def guarded_value(index: int) -> Any:
    """Specialises a dynamic int, and guards on it. operator.index leaves a node in torch 2.16."""
    return torch.fx.experimental.symbolic_shapes.guard_scalar(index)


def is_compiling_for_later() -> bool:
    """Whether the frame being traced will be saved, by aot_compile or the precompile cache."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        return InstructionTranslator.current_tx().output.package is not None
    except AttributeError:  # no frame is being traced on this thread
        return False


def has_expandable_segments() -> bool:
    """Whether the CUDA allocator has such segments, or will make them."""
    settings = getattr(torch._C, "_accelerator_getAllocatorSettings", None)
    if settings and "include_traces" in inspect.signature(torch.cuda.memory_snapshot).parameters:
        will = bool(re.search(r"expandable_segments\s*:\s*True", settings()))
        segments = [] if will else torch.cuda.memory_snapshot(include_traces=False)
    else:
        # With memory history on, this takes seconds, as it names every recorded frame.
        snapshot = torch.cuda.memory._snapshot()
        will, segments = snapshot["allocator_settings"]["expandable_segments"], snapshot["segments"]
    return will or any(segment["is_expandable"] for segment in segments)
