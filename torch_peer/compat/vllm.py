"""vLLM's peer-access helpers. docs/migrating.md lists the deliberate differences.

A local id is torch's index, unless ``set_assigned_physical_gpu_ids`` has been given a list. A
physical id is NVML's index, or on AMD the number that ``HIP_VISIBLE_DEVICES`` would hold.
"""

from collections.abc import Sequence

import torch.distributed as dist

from torch_peer.compat import _fabric, _local_ids, _physical_ids
from torch_peer.compat._local_ids import can_actually_p2p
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
    """Makes the local ids of this module index a list of physical ids, as vLLM's may.

    Args:
        ids: the list that vLLM's function of this name was given. With None, local ids are
            torch's indices again.

    Example::

        >>> set_assigned_physical_gpu_ids([0, 5])
        >>> gpu_p2p_access_check(0, 1)  # GPUs 0 and 5
        False
        >>> set_assigned_physical_gpu_ids(None)
    """
    global _assigned
    _assigned = None if ids is None else list(ids)


def gpu_p2p_access_check(src: int, tgt: int) -> bool:
    """Tests that transfers between two GPUs arrive, in both directions.

    Unlike vLLM's, it waits for no other rank.

    Args:
        src: the local id of one GPU.
        tgt: the local id of the other.

    Returns:
        True if both directions pass. A pair that could not be tested is False, with a
        ``PeerWarning``.

    Raises:
        InvalidDeviceError: if an id names no GPU that this process sees.

    Example::

        >>> gpu_p2p_access_check(0, 1)
        True
    """
    return _local_ids.verified_both_ways(src, tgt, _indices)


def _can_p2p(rank: int, world_size: int) -> bool:
    """Returns whether the GPUs with local ids below ``world_size`` all reach each other.

    Untested pairs are tested first, unless ``VLLM_SKIP_P2P_CHECK=1`` is set.

    Args:
        rank: the caller's rank. The answer does not depend on it.
        world_size: how many ranks there are, one to a GPU.

    Returns:
        True if the driver claims every pair in both directions, and none is vetoed.

    Raises:
        InvalidDeviceError: if the rank is outside the world, or the world has too few GPUs.

    Example::

        >>> _can_p2p(0, 4), _can_p2p(0, 8)
        (True, False)
    """
    verify = not _local_ids.is_skipped("VLLM_SKIP_P2P_CHECK")
    return _local_ids.all_reach_each_other(rank, world_size, verify=verify, translate=_indices)


def is_fully_connected(physical_device_ids: list[int]) -> bool:
    """Returns whether NVLink joins every pair of these GPUs, or one XGMI hive holds them all.

    It runs no test, and does not start CUDA.

    Args:
        physical_device_ids: distinct physical ids. This process need not see those GPUs.

    Returns:
        False also if a pair lacks access in either direction or is known to be faulty, or if NVML
        cannot be read.

    Raises:
        InvalidDeviceError: if an id names no GPU, or is repeated.

    Example::

        >>> is_fully_connected([0, 1, 2, 3]), is_fully_connected([0, 5])
        (True, False)
    """
    return _physical_ids.all_on_fast_links(physical_device_ids)


def has_cross_node_nvlink(group: "dist.ProcessGroup") -> bool:
    """Returns whether all ranks are on one working multi-node NVLink fabric.

    Every rank of the group must call it, with its own GPU as the current device.

    Args:
        group: the ranks to ask about.

    Returns:
        The same answer on every rank. It is False if a pair is known to be faulty, for a group of
        one rank, and before torch.distributed has started.

    Raises:
        PeerError: on every rank, if any rank's query fails or a rank does not arrive.

    Example::

        >>> has_cross_node_nvlink(torch.distributed.group.WORLD)
        False
    """
    return _fabric.has_several_ranks(group) and _fabric.on_one_fabric(group_topology(group))


def _indices(local_ids: Sequence[int]) -> Sequence[int]:
    return _physical_ids.indices_among(_assigned, local_ids)
