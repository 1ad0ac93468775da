"""What one rank finds out about its own GPU and the others on its host."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from .. import _host
from .._backends.base import Backend
from .._backends.native import NativeBackend
from .._device import resolve
from .._errors import DriverError, PeerError
from .._helper.process import environment_with
from .._topology.describe import describe, describe_in_helper
from .._topology.fabric import working_fabric
from .._topology.model import Topology
from .._verify.model import vetoes
from .._verify.run import Limits, verify_pairs
from .merge import Member, Row

_MASK = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}


def introduce(device: object, verify: bool, timeout: float) -> dict[str, Any]:
    backend, (index,) = resolve((device,))
    uuid = backend.identity(index).uuid
    if uuid is None:
        raise PeerError(f"{backend.source} gives no UUID, so the ranks cannot tell GPUs apart")
    try:
        fabric = working_fabric(backend, index, timeout)
    except DriverError as error:
        if not error.name.startswith("NVML"):
            raise
        fabric = None  # as in topology(): what NVML cannot tell is unknown, and access stands
    shared = None if fabric is None else "{}/{}".format(*astuple(fabric))
    return Member(_host.host_id(), backend.device_type, uuid, shared, bool(verify))._asdict()


def look(members: Sequence[Member], rank: int, device: object, timeout: float) -> Row:
    """This rank's link to each other GPU of the group on this host."""
    me = members[rank]
    backend, (own,) = resolve((device,))
    peers = {m.uuid for m in members if (m.host, m.device_type) == (me.host, me.device_type)}
    visible = {backend.identity(index).uuid: index for index in range(backend.device_count())}
    uuids = [me.uuid, *sorted(peers - {me.uuid})]
    machine = describe(backend, [own, *(visible[uuid] for uuid in uuids[1:] if uuid in visible)])
    row = _first_row(machine, uuids, "")
    masked = [uuid for uuid in uuids[1:] if uuid not in visible]
    if masked:
        row |= _look_past_mask(backend, machine, [me.uuid, *masked], timeout)
    return row


def _look_past_mask(backend: Backend, machine: Topology, uuids: list[str], timeout: float) -> Row:
    """A mask hides a GPU from this process but not from IPC, so ask a helper that has none."""
    if not isinstance(backend, NativeBackend):
        reason = (
            f"the peer's GPU is hidden from this rank, and {backend.source} cannot look further"
        )
        return dict.fromkeys(uuids[1:], (False, None, reason))
    if (machine.devices[0].uuid or "").startswith("MIG-"):
        reason = "this rank has a MIG instance, which cannot share memory with another instance"
        return dict.fromkeys(uuids[1:], (False, None, reason))
    mask = _MASK[backend.device_type]
    unmasked = describe_in_helper(
        [backend.device_type], uuids, environment_with(**{mask: None}), timeout
    )
    reason = (
        f"the peer's GPU is on this host, but stays hidden from this rank even without {mask}: "
        "a cgroup or container withholds it (as with Slurm's --gpus-per-task), or it is a MIG "
        "instance"
    )
    row: Row = dict.fromkeys(uuids[1:], (False, None, reason))
    return row | _first_row(unmasked, uuids, f"; {mask} hides the peer's GPU from this rank")


def _first_row(machine: Topology, uuids: list[str], note: str) -> Row:
    """The links from uuids[0]. The machine's UUIDs may have a vendor's prefix."""
    found = {u: d.index for d in machine.devices for u in uuids if (d.uuid or "").endswith(u)}
    own = found.pop(uuids[0], None)
    row: Row = {}
    for uuid, index in found.items() if own is not None else ():
        link = machine.link(own, index)
        reason = link.reason or f"the driver gives access over a link of kind {link.kind}"
        row[uuid] = (link.access, link.kind, reason + note)
    return row


def test(pairs: Sequence[tuple[str, str]], device: object, timeout: float) -> list[Any]:
    backend, _ = resolve((device,))
    verdicts = verify_pairs(backend, pairs, Limits.starting_now(timeout))
    return [[*pair, vetoes(v), v.status, v.reason] for pair, v in verdicts.items()]
