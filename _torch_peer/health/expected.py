"""Finds how a node differs from a known-good one. Under a mask, the visible GPUs are compared."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from _torch_peer.describe.links import note_on
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.health import masks
from _torch_peer.health.examine import Examination
from _torch_peer.health.findings import Finding, of_device, of_pair
from _torch_peer.health.pcie import is_narrower
from _torch_peer.model.topology import Device, Link, Pcie, Topology

#: For each of this node's devices that has one, the index of its counterpart in the good node.
_Partners = dict[int, int]

_REMEDY = (
    "read the kernel log, and look at the card and its settings; if the change is intended, save a "
    "new file with 'torch-peer --format json'"
)


def findings(node: Examination, expected: Topology) -> Iterator[Finding]:
    """Yields a finding for each difference from `expected`, and a note of what was not compared."""
    actual = node.machine.topology
    vendor = node.machine.vendor
    partners = _partners(actual, expected)
    least = masks.least_visible(vendor, len(expected.devices))
    yield from _device_count(actual, expected, partners, least)
    for index, partner in partners.items():
        yield from _name(actual.device(index), expected.device(partner))
        if index not in node.integrated:
            link = node.loaded_pcie.get(index, actual.device(index).pcie)
            yield from _pcie(index, link, expected.device(partner).pcie)
    unsure = _with_unknown_fabric(node) | _with_unknown_expected_fabric(expected, partners)
    yield from _fabrics(actual, expected, partners, unsure)
    yield from _fabric_handles(actual, expected, partners, vendor)
    if node.is_access_assumed:
        evidence = "access was not compared, as this driver moves bytes to answer about it"
        yield Finding("not_compared", evidence, "check without --passive")
    else:
        yield from _access(actual, expected, partners)
    yield from _links(actual, expected, partners)
    yield from _not_compared(actual, expected, partners)
    if not partners and least <= len(actual.devices) < len(expected.devices):
        evidence = "the visible GPUs are in other slots than the file's, so none was compared"
        yield Finding("not_compared", evidence, "check again without the mask")


def _partners(actual: Topology, expected: Topology) -> _Partners:
    """Matches by slot where the two have the same slots, since a missing GPU shifts the indices."""
    ours = _indices_by_slot(actual)
    theirs = _indices_by_slot(expected)
    if ours.keys() <= theirs.keys() or theirs.keys() <= ours.keys():
        return {index: theirs[slot] for slot, index in ours.items() if slot in theirs}
    if len(ours) == len(theirs):
        return {index: index for index in ours.values()}
    return {}


def _indices_by_slot(topology: Topology) -> dict[tuple[str | None, int], int]:
    """The tiles or instances of a card share its address, and are told apart by their order."""
    seen: Counter[str | None] = Counter()
    indices = {}
    for device in topology.devices:
        seen[device.pci_address] += 1
        indices[device.pci_address, seen[device.pci_address]] = device.index
    return indices


def _device_count(
    actual: Topology, expected: Topology, partners: _Partners, least: int
) -> Iterator[Finding]:
    """`least` is how many of the expected devices the masks in force leave visible."""
    count = len(actual.devices)
    if least <= count <= len(expected.devices) and actual.device_type == expected.device_type:
        return
    wanted = least if count < least else len(expected.devices)
    evidence = (
        f"there are {count} {actual.device_type} devices, "
        f"and {wanted} {expected.device_type} devices are expected"
    )
    extra: tuple[int, ...] = ()
    # Otherwise there is no telling which are missing or hidden, and which are extra.
    if partners and wanted == len(expected.devices):
        missing = [device for device in expected.devices if device.index not in partners.values()]
        addresses = [device.pci_address for device in missing if device.pci_address]
        if addresses:
            evidence += f"; missing: {', '.join(addresses)}"
        extra = tuple(device.index for device in actual.devices if device.index not in partners)
    yield Finding("unexpected_gpus", evidence, _REMEDY, devices=extra)


def _name(device: Device, wanted: Device) -> Iterator[Finding]:
    if _both_known_and_unequal(device.name, wanted.name):
        evidence = f"it is named {device.name!r}, and expected to be {wanted.name!r}"
        yield of_device("unexpected_gpus", evidence, _REMEDY, device.index)


def _pcie(index: int, ours: Pcie | None, theirs: Pcie | None) -> Iterator[Finding]:
    if not theirs:
        return
    if not ours or (theirs.width and not ours.width):
        remedy = "make sure that /sys/bus/pci can be read"
        yield of_device("unread", "its PCIe link could not be read", remedy, index)
        return
    if is_narrower(ours, theirs) or is_narrower(theirs, ours):
        evidence = f"its PCIe width is x{ours.width}, and expected to be x{theirs.width}"
        yield of_device("unexpected_pcie", evidence, _REMEDY, index)
    if _both_known_and_unequal(ours.max_generation, theirs.max_generation):
        evidence = (
            f"its highest PCIe generation is {ours.max_generation}, "
            f"and expected to be {theirs.max_generation}"
        )
        yield of_device("unexpected_pcie", evidence, _REMEDY, index)


def _with_unknown_fabric(node: Examination) -> set[int]:
    topology = node.machine.topology
    unknown = set(node.before.unread_fabrics) if node.before else set()
    for device in topology.devices:
        # A GPU that has a trait in place of a fabric has a finding of its own.
        if topology.traits(device.index) and not device.fabric:
            unknown.add(device.index)
    return unknown


def _with_unknown_expected_fabric(expected: Topology, partners: _Partners) -> set[int]:
    unknown = set()
    for index, partner in partners.items():
        links = expected.links_from(partner)
        kinds = {link.kind for peer, link in links.items() if peer != partner}
        # The library that describes links also describes fabrics.
        was_unread = kinds == {"unknown"} or bool(expected.traits(partner))
        if was_unread and not expected.device(partner).fabric:
            unknown.add(index)
    return unknown


def _fabric_handles(
    actual: Topology, expected: Topology, partners: _Partners, vendor: Vendor | None
) -> Iterator[Finding]:
    if vendor is None or vendor.links.fabric is None:
        return
    no_handles = vendor.links.fabric.no_handles
    for index, partner in partners.items():
        should_work = expected.device(partner).fabric and no_handles not in expected.traits(partner)
        if should_work and no_handles in actual.traits(index):
            evidence = f"the GPU {note_on(vendor, [no_handles])}. It is expected to use them"
            yield of_device("unexpected_fabric", evidence, _REMEDY, index)


def _fabrics(
    actual: Topology, expected: Topology, partners: _Partners, unsure: Collection[int]
) -> Iterator[Finding]:
    compared = {index: partner for index, partner in partners.items() if index not in unsure}
    for index, partner in compared.items():
        ours = _fabric_mates(actual, index, among=compared.keys())
        theirs = _fabric_mates(expected, partner, among=compared.values())
        if ours != theirs:
            evidence = (
                f"it is {_fabric_in_words(ours)}, and expected to be {_fabric_in_words(theirs)}"
            )
            yield of_device("unexpected_fabric", evidence, _REMEDY, index)


def _fabric_mates(topology: Topology, index: int, among: Iterable[int]) -> int | None:
    """Counts the other GPUs on a device's fabric. None if it is on none that spans hosts.

    Each rack has its own UUID and clique, so only who shares one can be compared.
    """
    fabric = topology.device(index).fabric
    if fabric is None or not fabric.cluster_uuid.strip("0-"):
        return None
    return sum(topology.device(other).fabric == fabric for other in among if other != index)


def _fabric_in_words(mates: int | None) -> str:
    if mates is None:
        return "on no fabric that spans hosts"
    return f"on a fabric with {mates} of the other GPUs"


def _access(actual: Topology, expected: Topology, partners: _Partners) -> Iterator[Finding]:
    for device, peer in itertools.permutations(partners, 2):
        link = actual.link(device, peer)
        wanted = expected.link(partners[device], partners[peer])
        if link.access and not wanted.access:
            evidence = "it has access, and was expected to have none"
            yield of_pair("unexpected_access", evidence, _REMEDY, (device, peer))
        elif wanted.access and not link.access:
            evidence = f"it was expected to have access: {link.reason}"
            yield of_pair("unexpected_access", evidence, _REMEDY, (device, peer))


def _links(actual: Topology, expected: Topology, partners: _Partners) -> Iterator[Finding]:
    in_like_slots = set()
    for index, partner in partners.items():
        if actual.device(index).pcie == expected.device(partner).pcie:
            in_like_slots.add(index)

    for device, peer in itertools.permutations(partners, 2):
        pair = (device, peer)
        link = actual.link(device, peer)
        wanted = expected.link(partners[device], partners[peer])
        if _differs(link, wanted, has_like_slots=in_like_slots.issuperset(pair)):
            evidence = (
                f"the link is {_link_in_words(link)}, and expected to be {_link_in_words(wanted)}"
            )
            yield of_pair("unexpected_link", evidence, _REMEDY, pair)


def _differs(link: Link, wanted: Link, *, has_like_slots: bool) -> bool:
    if "unknown" in (link.kind, wanted.kind):
        return False
    if link.kind != wanted.kind:
        return True
    if wanted.count is not None and link.count != wanted.count:
        return True
    if _both_known_and_unequal(link.pcie_path, wanted.pcie_path):
        return True
    # A PCIe rate follows the slots, which are compared for themselves, and may be idle.
    if link.kind == "pcie" and not has_like_slots:
        return False
    return _both_known_and_unequal(link.bandwidth, wanted.bandwidth)


def _not_compared(actual: Topology, expected: Topology, partners: _Partners) -> Iterator[Finding]:
    """Names what is known of this node, and not of the good one."""
    unknown = set()
    without_fabric = _with_unknown_expected_fabric(expected, partners)
    for index, partner in partners.items():
        ours = actual.device(index)
        theirs = expected.device(partner)
        if ours.name and not theirs.name:
            unknown.add("names")
        if ours.pcie and not theirs.pcie:
            unknown.add("PCIe links")
        if ours.fabric and index in without_fabric:
            unknown.add("fabrics")
    for device, peer in itertools.permutations(partners, 2):
        wanted = expected.link(partners[device], partners[peer])
        if wanted.kind == "unknown" and actual.link(device, peer).kind != "unknown":
            unknown.add("links between GPUs")
    if unknown:
        names = ", ".join(sorted(unknown))
        evidence = f"the file leaves these unknown, so they were not compared: {names}"
        remedy = "save the file again on a good node, where 'torch-peer check' says HEALTHY"
        yield Finding("not_compared", evidence, remedy)


def _link_in_words(link: Link) -> str:
    details = []
    if link.count:
        details.append(f"{link.count} bonded")
    if link.bandwidth:
        details.append(f"{link.bandwidth:g} GB/s")
    if link.pcie_path:
        details.append(link.pcie_path)
    return f"{link.kind} ({', '.join(details)})" if details else link.kind


def _both_known_and_unequal(ours: object, theirs: object) -> bool:
    return bool(ours and theirs and ours != theirs)
