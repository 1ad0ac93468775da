"""Every private name of torch's that we use. When a new torch breaks us, look here first."""

from __future__ import annotations

import os
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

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


def never_traced(function: Function) -> Function:
    """What torch.compiler.disable does, likewise. Dynamo skips it, and all that it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def guarded_value(index: int) -> Any:
    """Specialises a dynamic int, and guards on it. operator.index leaves a node in torch 2.16."""
    return torch.fx.experimental.symbolic_shapes.guard_scalar(index)


def exporting_flag() -> tuple[dict[str, object], str]:
    """Where torch.compiler.is_exporting finds its answer."""
    return vars(torch.compiler), "_is_exporting_flag"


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


without_torch_function = torch._C.DisableTorchFunction


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def collective_functions() -> list[tuple[str, Any, str]]:
    """The role, owner and name of each function of this build that leads to a communicator."""
    calls = "all_gather", "all_reduce", "broadcast", "reduce", "reduce_scatter"
    functions: list[tuple[str, Any, str]] = [
        ("broadcast", torch._C, "_broadcast"),
        ("broadcast_out", torch._C, "_broadcast_out"),
        ("broadcast_coalesced", torch._C, "_broadcast_coalesced"),
        ("choice_of_nccl", sys.modules.get("torch.cuda.nccl"), "is_available"),
        *(("nccl_call", torch._C, f"_nccl_{call}") for call in calls),
        ("new_group", _groups_module(), "_new_process_group_helper"),
    ]
    return [(role, owner, name) for role, owner, name in functions if hasattr(owner, name)]


def _groups_module() -> Any:
    return torch.distributed.distributed_c10d if torch.distributed.is_available() else None


def existing_groups() -> list[tuple[str, int]]:
    """The back end and size of each process group."""
    groups = _groups_module()._world.pg_map if _groups_module() else {}
    return [(str(backend).lower(), group.size()) for group, (backend, _) in groups.items()]


class NewGroup(NamedTuple):
    """A process group that is being made, and the ranks that are all making that call."""

    backend: str
    is_world: bool
    #: False if the ranks outside the group do not call.
    has_every_rank: bool
    store: Any
    rank: int
    size: int
    device: torch.device | None

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> NewGroup:
        """From the arguments of the function that `collective_functions` calls new_group."""
        is_world = not arguments["global_ranks_in_group"]
        store, rank, size = arguments["store"], arguments["group_rank"], arguments["group_size"]
        # Torch counts the groups that all ranks make, and names the others by a hash.
        has_every_rank = is_world or len(arguments["group_name"]) < 32
        if not has_every_rank:
            store = _groups_module().PrefixStore(arguments["group_name"], store)
        elif not is_world:
            rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        backend, device = str(arguments["backend"]).lower(), arguments.get("device_id")
        return NewGroup(backend, is_world, has_every_rank, store, rank, size, device)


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


def symmetric_memory_class() -> Any:
    """The class whose static methods allocate symmetric memory, and map it between ranks."""
    return torch._C._distributed_c10d._SymmetricMemory
