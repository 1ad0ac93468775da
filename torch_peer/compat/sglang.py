"""SGLang's peer-access helpers. docs/migrating.md lists the deliberate differences.

A local id is torch's index. A physical id is NVML's index, or on AMD the number that
``HIP_VISIBLE_DEVICES`` would hold.
"""

import torch
import torch.distributed as dist

from torch_peer.compat import _fabric, _local_ids, _physical_ids
from torch_peer.compat._local_ids import can_actually_p2p
from torch_peer.distributed import group_topology

__all__ = [
    "can_actually_p2p",
    "can_p2p",
    "gpu_p2p_access_check",
    "is_full_nvlink",
    "is_one_nvlink_clique",
]


def gpu_p2p_access_check(src: int, tgt: int) -> bool:
    """Tests that transfers between two GPUs arrive, in both directions.

    Unlike SGLang's, it waits for no other rank.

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
    return _local_ids.verified_both_ways(src, tgt)


def can_p2p(rank: int, world_size: int) -> bool:
    """Returns whether the GPUs with local ids below ``world_size`` all reach each other.

    Untested pairs are tested first, unless ``SGLANG_SKIP_P2P_CHECK=1`` is set.

    Args:
        rank: the caller's rank. The answer does not depend on it.
        world_size: how many ranks there are, one to a GPU.

    Returns:
        True if the driver claims every pair in both directions, and none is vetoed.

    Raises:
        InvalidDeviceError: if the rank is outside the world, or the world has too few GPUs.

    Example::

        >>> can_p2p(0, 4), can_p2p(0, 8)
        (True, False)
    """
    verify = not _local_ids.is_skipped("SGLANG_SKIP_P2P_CHECK")
    return _local_ids.all_reach_each_other(rank, world_size, verify=verify)


def is_full_nvlink(physical_device_ids: list[int], world_size: int) -> bool:
    """Returns whether NVLink joins every pair of these GPUs, or one XGMI hive holds them all.

    It runs no test, and does not start CUDA.

    Args:
        physical_device_ids: distinct physical ids. This process need not see those GPUs.
        world_size: unused. It is part of SGLang's signature.

    Returns:
        False also if a pair lacks access in either direction or is known to be faulty, or if NVML
        cannot be read.

    Raises:
        InvalidDeviceError: if an id names no GPU, or is repeated.

    Example::

        >>> is_full_nvlink([0, 1, 2, 3], 4), is_full_nvlink([0, 5], 2)
        (True, False)
    """
    return _physical_ids.all_on_fast_links(physical_device_ids)


def is_one_nvlink_clique(group: "dist.ProcessGroup", device: torch.device) -> bool:
    """Returns whether all ranks share one working NVLink fabric, or one host's NVSwitch.

    Every rank of the group must call it.

    Args:
        group: the ranks to ask about.
        device: this rank's GPU.

    Returns:
        The same answer on every rank. It is False if a pair is known to be faulty, and on AMD.

    Raises:
        PeerError: on every rank, if any rank's query fails or a rank does not arrive.

    Example::

        >>> is_one_nvlink_clique(torch.distributed.group.WORLD, torch.device("cuda", local_rank))
        True
    """
    return _fabric.in_one_clique(group_topology(group, device))
