"""vLLM's peer-access helpers. docs/migrating.md lists the deliberate differences."""

from collections.abc import Sequence

import torch.distributed as dist

from _torch_peer.errors import InvalidDeviceError
from torch_peer.compat import _shared
from torch_peer.compat._shared import can_actually_p2p
from torch_peer.distributed import group_topology

__all__ = [
    "_can_p2p",
    "can_actually_p2p",
    "gpu_p2p_access_check",
    "has_cross_node_nvlink",
    "is_fully_connected",
    "set_assigned_physical_gpu_ids",
]

_assigned: list[int] | None = None


def set_assigned_physical_gpu_ids(ids: list[int] | None) -> None:
    """Makes local ids index this list of physical ids. With None, they are torch's indices."""
    global _assigned
    _assigned = None if ids is None else list(ids)


def _devices(local_ids: Sequence[int]) -> Sequence[int]:
    return _devices_among(_assigned, local_ids)


def _devices_among(assigned: Sequence[int] | None, local_ids: Sequence[int]) -> Sequence[int]:
    if assigned is None:
        return local_ids
    for local_id in local_ids:
        if not 0 <= local_id < len(assigned):
            raise InvalidDeviceError(f"local id {local_id} is not among the assigned {assigned}")
    return _shared.visible_indices([assigned[local_id] for local_id in local_ids])


def gpu_p2p_access_check(src: int, tgt: int) -> bool:
    """Whether transfers between two local ids are verified, both ways."""
    return _shared.verified_both_ways(src, tgt, _devices)


def _can_p2p(rank: int, world_size: int) -> bool:
    """Whether the local ids below ``world_size`` all reach each other. It is not up to ``rank``."""
    verify = not _shared.is_skipped("VLLM_SKIP_P2P_CHECK")
    return _shared.all_reach_each_other(rank, world_size, verify, _devices)


def is_fully_connected(physical_device_ids: list[int]) -> bool:
    """Whether NVLink joins every pair of these physical ids, or one XGMI hive holds them."""
    return _shared.all_on_fast_links(physical_device_ids)


def has_cross_node_nvlink(group: "dist.ProcessGroup") -> bool:
    """Whether all ranks are on one working multi-node NVLink fabric. A collective."""
    return _shared.has_peers(group) and _shared.on_one_fabric(group_topology(group))
