"""The private names by which torch reaches NCCL, process groups and symmetric memory."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch


def collective_functions() -> list[tuple[str, Any, str]]:
    """Returns the role, owner and name of each function here that leads to a communicator."""
    functions: list[tuple[str, Any, str]] = [
        ("broadcast", torch._C, "_broadcast"),
        ("broadcast_out", torch._C, "_broadcast_out"),
        ("broadcast_coalesced", torch._C, "_broadcast_coalesced"),
        ("choice_of_nccl", sys.modules.get("torch.cuda.nccl"), "is_available"),
        ("new_group", _groups_module(), "_new_process_group_helper"),
    ]
    for call in ("all_gather", "all_reduce", "broadcast", "reduce", "reduce_scatter"):
        functions.append(("nccl_call", torch._C, f"_nccl_{call}"))
    return [(role, owner, name) for role, owner, name in functions if hasattr(owner, name)]


def _groups_module() -> Any:
    return torch.distributed.distributed_c10d if torch.distributed.is_available() else None


def existing_groups() -> list[tuple[str, int]]:
    """Returns the back end and size of each process group."""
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
    def of(arguments: Mapping[str, Any]) -> "NewGroup":
        """Reads the arguments of the function that `collective_functions` calls new_group."""
        is_world = not arguments["global_ranks_in_group"]
        # Torch counts the groups that all ranks make, and names the others by a hash.
        has_every_rank = is_world or len(arguments["group_name"]) < 32
        store = arguments["store"]
        rank = arguments["group_rank"]
        size = arguments["group_size"]
        if not has_every_rank:
            store = _groups_module().PrefixStore(arguments["group_name"], store)
        elif not is_world:
            rank = torch.distributed.get_rank()
            size = torch.distributed.get_world_size()
        return NewGroup(
            backend=str(arguments["backend"]).lower(),
            is_world=is_world,
            has_every_rank=has_every_rank,
            store=store,
            rank=rank,
            size=size,
            device=arguments.get("device_id"),
        )


def symmetric_memory_class() -> Any:
    """The class whose static methods allocate symmetric memory, and map it between ranks."""
    return torch._C._distributed_c10d._SymmetricMemory
