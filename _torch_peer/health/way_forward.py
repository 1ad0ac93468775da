"""What a user without root can do on a faulty node: take fewer GPUs, or avoid some pairs."""

from typing import NamedTuple

from _torch_peer.errors import PeerError
from _torch_peer.evidence.rules import Cause
from _torch_peer.health.examine import Examination
from _torch_peer.protect import limits
from _torch_peer.selection import choose
from _torch_peer.selection.mask import mask_line


class WayForward(NamedTuple):
    """Two ways to keep a job off the faulty pairs."""

    #: Devices whose pairs are all verified, each with the line that selects them, if there is one.
    groups: dict[tuple[int, ...], str | None]
    #: The variables under which the collective library can use all the GPUs, if it needs any.
    nccl_setting: str | None


def way_forward(node: Examination) -> WayForward:
    """Returns the ways forward on this node. The largest group comes first."""
    unverified = node.outcomes.keys() - node.verified
    groups = choose.groups(node.machine.topology, avoided=unverified)
    masks = {group: _mask_if_any(node, group) for group in groups}
    return WayForward(masks, _nccl_setting(node))


def _mask_if_any(node: Examination, group: tuple[int, ...]) -> str | None:
    if node.why_undescribed:
        return None
    try:
        return mask_line(node.backend, node.machine.topology, group)
    except PeerError:
        return None


def _nccl_setting(node: Examination) -> str | None:
    vendor = node.machine.vendor
    if vendor is None:
        return None
    topology = node.machine.topology
    avoidable = set()
    for device, peer in node.faulty:
        # Whether a pair is used is not a matter of NCCL's level once its GPU is lost.
        is_lost = node.outcomes[device, peer].cause is Cause.LOST_GPU
        if not is_lost and topology.link(device, peer).access:
            avoidable.add((device, peer))
    needed = limits.against(vendor, topology, avoidable, node.verified)
    return limits.as_text(limits.variables(vendor, needed)) or None
