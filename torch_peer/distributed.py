"""Agree: do all ranks get one answer?"""

from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from _torch_peer.drivers.backend import Backend
from _torch_peer.errors import PeerError
from _torch_peer.evidence import explain
from _torch_peer.group.agree import agree
from _torch_peer.group.topology import GroupTopology
from _torch_peer.support.arguments import check_timeout
from _torch_peer.support.deadline import Deadline
from torch_peer._compile import untraced
from torch_peer._device import DeviceLike, current_device_type, resolve_within
from torch_peer._model import publish

__all__ = ["GroupTopology", "group_topology"]

GroupTopology.__module__ = __name__
publish("Link")


@untraced
def group_topology(
    group: "dist.ProcessGroup | DeviceMesh | None" = None,
    device: DeviceLike = None,
    *,
    verify: bool = False,
    timeout: float = 60.0,
) -> GroupTopology:
    """Which ranks can reach each other's GPU memory. Every rank of the group must call it.

    The ranks talk through the group's store, so no NCCL or XCCL communicator is started.

    Args:
        group: a process group or a one-dimensional DeviceMesh; by default, the world.
        device: this rank's GPU; by default, the group's ``device_id``, or else the current device.
        verify: move real bytes within each host and over the fabric, and let a fault veto.
        timeout: seconds for the whole call, waiting for the other ranks included.

    Raises:
        PeerError: the same on every rank, if any rank's query fails or a rank does not arrive.

    Example::

        >>> peers = group_topology()
        >>> peers.all_peers, peers.islands
        (False, ((0, 1, 2, 3), (4, 5, 6, 7)))
    """
    return _agree(
        group, device, verify, Deadline(check_timeout(timeout)), explain.BY_TIMEOUT_ARGUMENT
    )


def _agree(
    given: object, device: DeviceLike, verify: bool, deadline: Deadline, remedies: explain.Remedies
) -> GroupTopology:
    group = _checked(given)
    if device is None:
        # init_process_group(device_id=...) need not make that device current.
        device = group.bound_device_id or _checked(None).bound_device_id
    if device is None and isinstance(given, DeviceMesh) and given.device_type != "cpu":
        device = given.device_type

    def own_device(limit: Deadline) -> tuple[Backend, int, bool]:
        backend, (index,) = resolve_within(limit, (device,))
        return backend, index, current_device_type((device,), backend.device_type) is not None

    store = _store_of(group)
    return agree(store, group.rank(), group.size(), own_device, verify, deadline, remedies)


def _store_of(group: "dist.ProcessGroup") -> Any:
    if not _is_fake(group):
        return dist.PrefixStore("torch_peer", group.get_group_store())  # type: ignore[attr-defined]
    if group.size() > 1:
        raise PeerError(
            "group_topology must hear from every rank, and this is a fake process group, whose "
            "other ranks do not exist"
        )
    return dist.HashStore()  # type: ignore[attr-defined]


def _is_fake(group: "dist.ProcessGroup") -> bool:
    try:
        return str(dist.get_backend(group)) == "fake"
    except ValueError:  # a group that was built by hand, and so has no registered back end
        return False


def _group_of(mesh: DeviceMesh) -> object:
    if mesh.ndim != 1:
        name = (mesh.mesh_dim_names or ("name",))[-1]
        raise PeerError(
            f"group_topology takes a mesh of one dimension, and this has {mesh.ndim}: "
            f"pass one of them, as mesh[{name!r}] or mesh.get_group({mesh.ndim - 1})"
        )
    return dist.GroupMember.NON_GROUP_MEMBER if mesh.get_coordinate() is None else mesh.get_group()


def _checked(group: Any) -> "dist.ProcessGroup":
    if not dist.is_available() or not dist.is_initialized():
        raise PeerError("group_topology needs torch.distributed.init_process_group() first")
    if group is None:
        group = dist.group.WORLD
    if isinstance(group, DeviceMesh):
        group = _group_of(group)
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise PeerError(f"rank {dist.get_rank()} is not in this group, so it must not call with it")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup, a DeviceMesh or None, not {group!r:.120}")
    return group
