"""SGLang's peer-access helpers. docs/migrating.md lists the deliberate differences."""

import torch
import torch.distributed as dist

from torch_peer.compat import _shared
from torch_peer.compat._shared import can_actually_p2p
from torch_peer.distributed import group_topology

__all__ = [
    "can_actually_p2p",
    "can_p2p",
    "gpu_p2p_access_check",
    "is_full_nvlink",
    "is_one_nvlink_clique",
]


def gpu_p2p_access_check(src: int, tgt: int) -> bool:
    """Whether transfers between two local ids are verified, both ways."""
    return _shared.verified_both_ways(src, tgt)


def can_p2p(rank: int, world_size: int) -> bool:
    """Whether the local ids below ``world_size`` all reach each other. It is not up to ``rank``."""
    verify = not _shared.is_skipped("SGLANG_SKIP_P2P_CHECK")
    return _shared.all_reach_each_other(rank, world_size, verify)


def is_full_nvlink(physical_device_ids: list[int], world_size: int) -> bool:
    """Whether NVLink, or one XGMI hive, joins these physical ids. ``world_size`` is unused."""
    return _shared.all_on_fast_links(physical_device_ids)


def is_one_nvlink_clique(group: "dist.ProcessGroup", device: torch.device) -> bool:
    """Whether all ranks share one NVLink fabric, or one host's NVSwitch. A collective."""
    return _shared.in_one_clique(group_topology(group, device))
