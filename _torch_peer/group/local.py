"""What one rank finds out about its own GPU and the others on its host."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from typing import NamedTuple

from _torch_peer.describe.fabric import working_fabric
from _torch_peer.describe.links import links_from, links_past_mask
from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.interface.links import wiring_of
from _torch_peer.errors import PeerError
from _torch_peer.group.topology import Cell
from _torch_peer.model.topology import Link
from _torch_peer.support import host
from _torch_peer.support.arguments import KeyPair
from _torch_peer.support.deadline import Deadline

#: By the peer's key.
Row = dict[str, Cell]


class Member(NamedTuple):
    host: str
    device_type: str
    key: str
    fabric: str | None
    vendor: str | None = None
    pci_address: str | None = None
    #: What is wrong with its fabric, as the rest of a sentence about the GPU.
    fabric_problem: str | None = None
    #: Whether its GPU is only the current one of several.
    had_other_choices: bool = False

    @property
    def name_on_fabric(self) -> str:
        """How evidence from other hosts names its GPU."""
        return f"{self.key} of {self.host}"


def _indices_by_key(backend: Backend) -> dict[str | None, int]:
    keys = [backend.key(index) for index in range(backend.device_count())]
    known = [key for key in keys if key is not None]
    if len(set(known)) < len(known):
        raise PeerError(
            f"{backend.source} gives several devices one UUID, so the ranks cannot tell GPUs apart"
        )
    return {key: index for index, key in enumerate(keys)}


def own_member(backend: Backend, index: int, is_default: bool, deadline: Deadline) -> Member:
    """`is_default` is whether the caller left the choice of GPU to the current device."""
    identity = backend.identity(index)
    if identity.key is None:
        raise PeerError(f"{backend.source} gives no UUID, so the ranks cannot tell GPUs apart")
    # As in topology(): what cannot be read is unknown, and access stands.
    fabric, fabric_problem = working_fabric(backend, index, deadline, may_be_unknown=True)
    return Member(
        host.host_id(),
        backend.device_type,
        identity.key,
        None if fabric is None else "{}/{}".format(*astuple(fabric)),
        backend.vendor.name if backend.vendor else None,
        identity.pci_address,
        fabric_problem,
        is_default and len(_indices_by_key(backend)) > 1,
    )


def own_row(
    backend: Backend, me: Member, near: Iterable[Member], faulty: set[str], deadline: Deadline
) -> Row:
    """This rank's link to each other GPU of the group on this host. `faulty` has peers' keys."""
    peers = {member.key for member in near if member.device_type == me.device_type}
    visible = _indices_by_key(backend)
    seen = sorted(key for key in peers - {me.key} if key in visible)
    links = links_from(backend, visible[me.key], [visible[key] for key in seen], faulty)
    row = {key: _cell(link, "") for key, link in zip(seen, links, strict=True)}
    masked = sorted(key for key in peers if key not in visible)
    return row | _past_mask(backend, visible[me.key], masked, faulty, deadline) if masked else row


def _past_mask(
    backend: Backend, own: int, masked: Sequence[str], faulty: set[str], deadline: Deadline
) -> Row:
    """A mask hides a GPU from this process but not from IPC, so ask a helper that has none."""
    vendor = backend.vendor
    if vendor is None:
        reason = (
            f"the peer's GPU is hidden from this rank, and {backend.source} cannot look further"
        )
        return dict.fromkeys(masked, Cell(False, reason))
    identity = backend.identity(own)
    with wiring_of(backend.vendor, {own: identity}) as wiring:
        isolation = vendor.transfers.isolation(wiring.printed_uuid(own) or "")
    if isolation:
        return dict.fromkeys(masked, Cell(False, f"this rank's GPU has no peers: {isolation}"))
    mask = " and ".join(name for name in vendor.masking.unmask() if name in os.environ) or "a mask"
    reason = (
        f"the peer's GPU is on this host, but stays hidden from this rank even without {mask}: "
        "a cgroup or container withholds it (as with Slurm's --gpus-per-task), or it is a "
        "partition of a GPU"
    )
    links = links_past_mask(vendor, identity.key or "", masked, faulty, deadline)
    note = f"; {mask} hides the peer's GPU from this rank"
    return {k: _cell(links[k], note) if k in links else Cell(False, reason) for k in masked}


def _cell(link: Link, note: str) -> Cell:
    reason = link.reason or f"the driver gives access over a link of kind {link.kind}"
    facts = link.kind, link.atomics, link.count, link.pcie_path, link.bandwidth
    return Cell(link.access, reason + note, *facts, is_vetoed=link.claimed and not link.access)


def gpus_seen(member: Member, row: Row) -> set[str]:
    """Masks aside."""
    return {member.key, *(key for key, cell in row.items() if cell.kind)}


def probers(near: Mapping[int, Member], rows: Mapping[int, Row]) -> dict[KeyPair, int]:
    """Who tests each claimed pair of one host's ranks: the first that can see both GPUs."""
    sees = {rank: gpus_seen(near[rank], row) for rank, row in rows.items()}
    pairs = ((near[r].key, peer) for r in rows for peer, cell in rows[r].items() if cell.claimed)
    return {
        pair: next(r for r in rows if sees[r].issuperset(pair)) for pair in dict.fromkeys(pairs)
    }
