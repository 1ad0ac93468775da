"""Every private name of torch's that we use. When a new torch breaks us, look here first."""

import os
import re
import sys
import traceback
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

    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if "torch._dynamo.aot_compile" in callers:
        return True
    try:
        return InstructionTranslator.current_tx().output.package is not None
    except AttributeError:  # no frame is being traced on this thread
        return False


def has_expandable_segments() -> bool:
    """Whether the CUDA allocator has such segments, or will make them."""
    # With memory history on, a snapshot takes seconds, as it names every recorded frame.
    known = _expandable_without_snapshot() if torch._C._cuda_isHistoryEnabled() else None
    if known is not None:
        return known
    snapshot = torch.cuda.memory._snapshot()
    segments = (segment["is_expandable"] for segment in snapshot["segments"])
    return snapshot["allocator_settings"]["expandable_segments"] or any(segments)


def _expandable_without_snapshot() -> bool | None:
    """None where the cheap signs leave any doubt."""
    if not hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        return None
    # Only the last text is kept, while a setting that it leaves out stays as it was.
    text = torch._C._accelerator_getAllocatorSettings()
    values = re.findall(r"expandable_segments\s*:\s*(\w+)", text)
    if values[-1:] == ["True"]:
        return True
    is_first_text = text in [
        os.environ.get(f"PYTORCH_{n}_CONF", "") for n in ("ALLOC", "CUDA_ALLOC")
    ]
    if not values and not is_first_text:
        return None
    for count in map(torch.cuda.memory_stats, range(torch.cuda.device_count())):
        taken, freed, held = (
            count[f"reserved_bytes.all.{n}"] for n in ("allocated", "freed", "current")
        )
        # Mapping such memory counts as an allocation, and adds no segment. The counts can be reset.
        if count["num_device_alloc"] > count["segment.all.allocated"] or taken - freed != held:
            return None
    return False
