"""Finds faults in a machine's description. A link that is idle or absent by design is none.

"Like" GPUs are those of the same name. What sets one apart from its likes is suspect.
"""

from collections.abc import Iterator, Mapping

from _torch_peer.describe.links import note_on
from _torch_peer.drivers.interface.links import FastLink
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.drivers.link_kinds import FAST_LINKS
from _torch_peer.health.examine import Examination
from _torch_peer.health.findings import CHECK_AGAIN, Finding, of_device, of_pair
from _torch_peer.health.readings import Readings
from _torch_peer.model.topology import Device, Pcie, Topology, islands
from _torch_peer.support import ranges

# Bridges join at most four cards, so a spare card beside so few is nothing unusual.
_MOST_BRIDGED = 4


def findings(node: Examination) -> Iterator[Finding]:
    """Yields the findings about the links, and then about each device."""
    topology = node.machine.topology
    vendor = node.machine.vendor
    if node.before is None:
        yield Finding("unread", "the driver did not give the state of the GPUs", CHECK_AGAIN)
    readings = node.before or Readings()

    yield from _fast_links_without_access(topology)
    yield from _unjudged_links(topology, vendor)
    yield from _unread_fabrics(readings)
    for device in topology.devices:
        likes = [other for other in topology.devices if other.name == device.name]
        yield from _narrow_pcie(device, likes)
        yield from _links_down(topology, device.index, likes, readings.switch_links)
        yield from _fallback_to_pcie(topology, device.index, likes)
        if vendor:
            yield from _traits(vendor, topology, device.index)
            yield from _peer_limit(vendor, topology, device.index)


def is_narrower(link: Pcie, other: Pcie) -> bool:
    """Whether a PCIe link has fewer lanes than another, in a way that idling cannot explain."""
    if not link.width or not other.width or link.width >= other.width:
        return False
    if link.width == link.max_width:  # its slot has no more
        return True
    # Some cards drop lanes along with their generation.
    awake_generation = min(link.max_generation or 0, other.generation or 0)
    return (link.generation or 0) >= awake_generation


def _fast_links_without_access(topology: Topology) -> Iterator[Finding]:
    for pair, link in topology.links().items():
        if link.kind in FAST_LINKS and not link.access:
            evidence = f"a link of the kind {link.kind} is up, but {link.reason}"
            remedy = f"undo any driver setting against peer access; {FAST_LINKS[link.kind].advice}"
            yield of_pair("fast_link_no_access", evidence, remedy, pair)


def _unjudged_links(topology: Topology, vendor: Vendor | None) -> Iterator[Finding]:
    """An unknown link is a gap in the check, unless one of its ends is isolated on purpose."""
    isolated = set()
    for device in topology.devices:
        if vendor and (why := vendor.transfers.isolation(device.uuid or "")):
            isolated.add(device.index)
            evidence = f"its links are not judged: {why}"
            yield of_device("isolated", evidence, "nothing, if that is intended", device.index)
    for pair, link in topology.links().items():
        if link.kind == "unknown" and isolated.isdisjoint(pair):
            remedy = "run it with --verbose to see why"
            yield of_pair("unread", "the link could not be read", remedy, pair)


def _unread_fabrics(readings: Readings) -> Iterator[Finding]:
    for index, error in readings.unread_fabrics.items():
        if not error.is_not_offered:
            yield of_device("unread", f"its state could not be read: {error}", CHECK_AGAIN, index)


def _narrow_pcie(device: Device, likes: list[Device]) -> Iterator[Finding]:
    """A narrow slot lowers the maximum too, and so is not found."""
    own = device.pcie
    if not own or not own.width or not own.max_width or own.width >= own.max_width:
        return
    evidence = f"its PCIe link runs at x{own.width} of x{own.max_width}"
    remedy = "reseat the card and any riser, and look at the slot's settings in the firmware"
    for other in likes:
        if other.pcie and is_narrower(own, other.pcie):
            evidence += f", and a like GPU has x{other.pcie.width}"
            yield of_device("pcie_narrow", evidence, remedy, device.index)
            return
    yield of_device("pcie_below_maximum", evidence, remedy, device.index)


def _peers_on_switch(topology: Topology, index: int) -> dict[int, FastLink]:
    """Returns the peers that a device reaches through a switch of the vendor's own."""
    peers = {}
    for peer, link in topology.links_from(index).items():
        fast = FAST_LINKS.get(link.kind)
        if fast and fast.hub:
            peers[peer] = fast
    return peers


def _links_down(
    topology: Topology, index: int, likes: list[Device], switch_links: Mapping[int, int]
) -> Iterator[Finding]:
    peers = _peers_on_switch(topology, index)
    counts = [switch_links.get(other.index, 0) for other in likes if other.index in peers]
    most = max(counts, default=0)
    own = switch_links.get(index)
    if own and own < most:
        fast = next(iter(peers.values()))
        evidence = f"it has {own} links to the {fast.hub}, and like GPUs have {most}"
        yield of_device("links_down", evidence, fast.advice, index)


def _fallback_to_pcie(topology: Topology, index: int, likes: list[Device]) -> Iterator[Finding]:
    """Finds a GPU that has only PCIe, beside likes that are joined by more than bridges."""
    links = topology.links_from(index)
    if any(link.kind in FAST_LINKS for link in links.values()):
        return
    over_pcie = [other.index for other in likes if links[other.index].kind == "pcie"]
    joined = _most_cards_on_fast_links(topology, over_pcie)
    if len(joined) < 2:
        return
    kind = topology.link(joined[0], joined[1]).kind
    if FAST_LINKS[kind].hub or len(joined) > _MOST_BRIDGED:
        evidence = f"it has only PCIe, while the like GPUs {ranges.as_text(joined)} have {kind}"
        yield of_device("fell_back_to_pcie", evidence, FAST_LINKS[kind].advice, index)


def _most_cards_on_fast_links(topology: Topology, among: list[int]) -> list[int]:
    """Returns the largest island of cards that fast links join, as the first device of each."""

    def share_a_card(device: int, peer: int) -> bool:
        return topology.link(device, peer).kind == "same_card"

    def have_fast_link(device: int, peer: int) -> bool:
        return topology.link(device, peer).kind in FAST_LINKS

    cards = [devices[0] for devices in islands(among, share_a_card)]
    return max(islands(cards, have_fast_link), key=len, default=[])


def _traits(vendor: Vendor, topology: Topology, index: int) -> Iterator[Finding]:
    """The vendor says which of its traits are findings."""
    for name in topology.traits(index):
        trait = vendor.links.traits.get(name)
        if trait and trait.finding:
            evidence = f"the GPU {note_on(vendor, [name])}"
            yield of_device(trait.finding, evidence, trait.remedy, index)


def _peer_limit(vendor: Vendor, topology: Topology, index: int) -> Iterator[Finding]:
    limit = vendor.links.peer_limit
    peers = sum(link.access for link in topology.links_from(index).values())
    if limit and peers > limit and not _peers_on_switch(topology, index):
        evidence = f"the driver claims {peers} peers for it, and can connect only {limit} at a time"
        remedy = f"give a job that enables every pair at most {limit + 1} GPUs"
        yield of_device("peer_limit", evidence, remedy, index)
