"""Agree: do all ranks get one answer?"""

import time
from typing import Any

import torch.distributed as dist

from ._compile import untraced
from ._device import Device
from ._errors import PeerError, check_timeout
from ._group import local
from ._group.exchange import Exchange
from ._group.merge import GroupTopology, Member, Row, merge, probers

__all__ = ["GroupTopology", "group_topology"]


@untraced
def group_topology(
    group: "dist.ProcessGroup | None" = None,
    device: Device = None,
    *,
    verify: bool = False,
    timeout: float = 60.0,
) -> GroupTopology:
    """Which ranks can reach each other's GPU memory. Every rank of the group must call it.

    The ranks talk through the group's store, so no NCCL or XCCL communicator is started.

    Args:
        group: a process group; by default, the world.
        device: this rank's GPU; by default, the group's ``device_id``, or else the current device.
        verify: test each host's pairs with real transfers, and let a fault overrule the driver.
        timeout: seconds to wait for all ranks to arrive, and then again for their answers.

    Raises:
        PeerError: the same on every rank, if any rank's query fails or a rank does not arrive.

    Example::

        >>> peers = group_topology()
        >>> peers.all_peers, peers.islands
        (False, ((0, 1, 2, 3), (4, 5, 6, 7)))
    """
    timeout = check_timeout(timeout)
    group = _checked(group)
    if device is None:
        # init_process_group(device_id=...) need not make that device current.
        device = group.bound_device_id or _checked(None).bound_device_id
    rank = group.rank()
    store = dist.PrefixStore("torch_peer", group.get_group_store())  # type: ignore[attr-defined]
    gather = Exchange(store, rank, group.size(), timeout).all_gather

    deadline = time.monotonic() + timeout
    introductions = gather(lambda: local.introduce(device, verify, timeout / 2), deadline)
    members = [Member.from_report(rank, report) for rank, report in enumerate(introductions)]
    if len({member.verify for member in members}) > 1:
        asking = [rank for rank, member in enumerate(members) if member.verify]
        raise PeerError(f"all ranks must pass the same verify, and only {asking} passed True")

    # From here the ranks' clocks run together.
    deadline = time.monotonic() + timeout
    rows: list[Row] = gather(lambda: local.look(members, rank, device, timeout / 2), deadline)
    verdicts = []
    if verify:
        pairs = probers(members, rows).get(rank, [])
        budget = max(0.01, min(30.0, 0.75 * (deadline - time.monotonic())))
        verdicts = gather(lambda: local.test(pairs, device, budget), deadline)
    return merge(members, rows, verdicts)


def _checked(group: Any) -> "dist.ProcessGroup":
    if not dist.is_available() or not dist.is_initialized():
        raise PeerError("group_topology needs torch.distributed.init_process_group() first")
    if group is None:
        group = dist.group.WORLD
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise PeerError(f"rank {dist.get_rank()} is not in this group, so it must not call with it")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup or None, not {group!r:.120}")
    return group
