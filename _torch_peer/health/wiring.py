"""Faults that show in a machine's description. A link that is idle or absent by design is none."""

from collections.abc import Iterator, Mapping

from _torch_peer.describe.links import note_on
from _torch_peer.describe.machine_file import Machine
from _torch_peer.drivers.interface.links import FastLink
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.drivers.link_kinds import FAST_LINKS
from _torch_peer.health.findings import Finding, of_pair
from _torch_peer.model.topology import Device, Pcie, Topology, islands
from _torch_peer.support import ranges

# Bridges join at most four cards, so a spare card beside so few is nothing unusual.
_MOST_BRIDGED = 4
_RESEAT = "reseat the card and any riser, and look at the slot's settings in the firmware"


def findings(machine: Machine, switch_links: Mapping[int, int]) -> Iterator[Finding]:
    topology, vendor = machine.topology, machine.vendor
    yield from _links(topology, vendor)
    for device in topology.devices:
        like = [other for other in topology.devices if other.name == device.name]
        yield from _pcie_width(device, like)
        yield from _links_down(topology, device, like, switch_links)
        yield from _fallback(topology, device, like)
        if vendor:
            yield from _traits(vendor, topology, device)
            yield from _peer_limit(vendor, topology, device)


def _links(topology: Topology, vendor: Vendor | None) -> Iterator[Finding]:
    isolated = set()
    for device in topology.devices:
        if vendor and (why := vendor.transfers.isolation(device.uuid or "")):
            isolated.add(device.index)
            remedy = "nothing, if that is intended"
            yield Finding("isolated", f"its links are not judged: {why}", remedy, (device.index,))
    for pair, link in topology.links().items():
        if link.kind in FAST_LINKS and not link.access:
            evidence = f"a link of the kind {link.kind} is up, but {link.reason}"
            remedy = f"undo any driver setting against peer access; {FAST_LINKS[link.kind].advice}"
            yield of_pair("fast_link_no_access", evidence, remedy, pair)
        if link.kind == "unknown" and isolated.isdisjoint(pair):
            yield of_pair(
                "unread", "the link could not be read", "run it with --verbose to see why", pair
            )


def _traits(vendor: Vendor, topology: Topology, device: Device) -> Iterator[Finding]:
    for trait in topology.traits(device.index):
        known = vendor.links.traits.get(trait)
        if known and known.finding:
            evidence = f"the GPU {note_on(vendor, [trait])}"
            yield Finding(known.finding, evidence, known.remedy, (device.index,))


def _pcie_width(device: Device, like: list[Device]) -> Iterator[Finding]:
    """A narrow slot lowers the maximum too, and so is not found."""
    own = device.pcie
    if own and own.width and own.max_width and own.width < own.max_width:
        evidence = f"its PCIe link runs at x{own.width} of x{own.max_width}"
        wider = [other.pcie.width for other in like if other.pcie and is_narrower(own, other.pcie)]
        evidence += f", and a like GPU has x{wider[0]}" if wider else ""
        code = "pcie_narrow" if wider else "pcie_below_maximum"
        yield Finding(code, evidence, _RESEAT, (device.index,))


def is_narrower(link: Pcie, other: Pcie) -> bool:
    """Whether idling cannot explain it. Some cards drop lanes along with their generation."""
    may_idle = (link.generation or 0) < min(link.max_generation or 0, other.generation or 0)
    is_by_slot = link.width == link.max_width
    return 0 < (link.width or 0) < (other.width or 0) and (is_by_slot or not may_idle)


def _on_switch(topology: Topology, device: int) -> dict[int, FastLink]:
    """Its peers through a switch."""
    row = [(peer, FAST_LINKS.get(link.kind)) for peer, link in topology.links_from(device).items()]
    return {peer: fast for peer, fast in row if fast and fast.hub}


def _links_down(
    topology: Topology, device: Device, like: list[Device], counts: Mapping[int, int]
) -> Iterator[Finding]:
    peers, own = _on_switch(topology, device.index), counts.get(device.index)
    most = max((counts.get(other.index, 0) for other in like if other.index in peers), default=0)
    if own and own < most:
        fast = next(iter(peers.values()))
        evidence = f"it has {own} links to the {fast.hub}, and like GPUs have {most}"
        yield Finding("links_down", evidence, fast.advice, (device.index,))


def _fallback(topology: Topology, device: Device, like: list[Device]) -> Iterator[Finding]:
    if any(link.kind in FAST_LINKS for link in topology.links_from(device.index).values()):
        return
    over_pcie = [
        other.index for other in like if topology.link(device.index, other.index).kind == "pcie"
    ]
    cards = [
        card[0] for card in islands(over_pcie, lambda a, b: topology.link(a, b).kind == "same_card")
    ]
    joined = max(
        islands(cards, lambda a, b: topology.link(a, b).kind in FAST_LINKS), key=len, default=[]
    )
    if len(joined) > 1:
        kind = topology.link(joined[0], joined[1]).kind
        if FAST_LINKS[kind].hub or len(joined) > _MOST_BRIDGED:
            evidence = f"it has only PCIe, while the like GPUs {ranges.as_text(joined)} have {kind}"
            yield Finding("fell_back_to_pcie", evidence, FAST_LINKS[kind].advice, (device.index,))


def _peer_limit(vendor: Vendor, topology: Topology, device: Device) -> Iterator[Finding]:
    peers, limit = (
        sum(link.access for link in topology.links_from(device.index).values()),
        vendor.links.peer_limit,
    )
    if limit and peers > limit and not _on_switch(topology, device.index):
        evidence = f"the driver claims {peers} peers for it, and can connect only {limit} at a time"
        remedy = f"give a job that enables every pair at most {limit + 1} GPUs"
        yield Finding("peer_limit", evidence, remedy, (device.index,))
