"""How a machine differs from a known-good one. What that one leaves unknown is not compared."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from _torch_peer.health.findings import Finding, of_pair
from _torch_peer.health.wiring import is_narrower
from _torch_peer.model.topology import Device, Link, Topology

_REMEDY = (
    "read the kernel log, and look at the card and its settings; if the change is intended, save a "
    "new file with 'torch-peer --format json'"
)


def findings(actual: Topology, expected: Topology, unsure: Collection[int]) -> Iterator[Finding]:
    """`unsure` has the devices whose fabric is not known."""
    partners = _partners(actual, expected)
    yield from _gpus(actual, expected, partners)
    for index, partner in partners.items():
        yield from _pcie(actual.devices[index], expected.devices[partner])
    sure = {index: partner for index, partner in partners.items() if index not in unsure}
    for index, partner in sure.items():
        ours, theirs = _fabric(actual, index, sure), _fabric(expected, partner, sure.values())
        if ours != theirs:
            evidence = f"it is {ours}, and expected to be {theirs}"
            yield Finding("unexpected_fabric", evidence, _REMEDY, (index,))
    same_slots = {
        i for i, p in partners.items() if actual.devices[i].pcie == expected.devices[p].pcie
    }
    for a, b in itertools.permutations(partners, 2):
        link, wanted = actual.link(a, b), expected.link(partners[a], partners[b])
        if link.access != wanted.access:
            evidence = "it has access, and was expected to have none"
            evidence = evidence if link.access else f"it was expected to have access: {link.reason}"
            yield of_pair("unexpected_access", evidence, _REMEDY, (a, b))
        if "unknown" not in (link.kind, wanted.kind) and _differs(
            link, wanted, same_slots >= {a, b}
        ):
            evidence = f"the link is {_in_words(link)}, and expected to be {_in_words(wanted)}"
            yield of_pair("unexpected_link", evidence, _REMEDY, (a, b))


def _partners(actual: Topology, expected: Topology) -> dict[int, int]:
    """By slot where the two have the same slots, since a missing GPU shifts the indices."""
    ours, theirs = _slots(actual), _slots(expected)
    if ours.keys() <= theirs.keys() or theirs.keys() <= ours.keys():
        return {index: theirs[slot] for slot, index in ours.items() if slot in theirs}
    return {index: index for index in ours.values()} if len(ours) == len(theirs) else {}


def _slots(machine: Topology) -> dict[tuple[str | None, int], int]:
    """The tiles or instances of a card share its address, and are told apart by their order."""
    seen: Counter[str | None] = Counter()
    slots = {}
    for device in machine.devices:
        seen[device.pci_address] += 1
        slots[device.pci_address, seen[device.pci_address]] = device.index
    return slots


def _gpus(actual: Topology, expected: Topology, partners: dict[int, int]) -> Iterator[Finding]:
    ours, theirs = (f"{len(m.devices)} {m.device_type}" for m in (actual, expected))
    if ours != theirs:
        gone = [d.pci_address for d in expected.devices if d.index not in partners.values()]
        where = f"; missing: {', '.join(filter(None, gone))}" if partners and any(gone) else ""
        evidence = f"there are {ours} devices, and {theirs} devices are expected{where}"
        extra = tuple(d.index for d in actual.devices if partners and d.index not in partners)
        yield Finding("unexpected_gpus", evidence, f"look for a mask; {_REMEDY}", extra)
    for index, partner in partners.items():
        name, wanted = actual.devices[index].name, expected.devices[partner].name
        if name and wanted and name != wanted:
            evidence = f"it is named {name!r}, and expected to be {wanted!r}"
            yield Finding("unexpected_gpus", evidence, _REMEDY, (index,))


def _pcie(device: Device, wanted: Device) -> Iterator[Finding]:
    ours, theirs, about = device.pcie, wanted.pcie, (device.index,)
    if not theirs:
        return
    if not ours or (theirs.width and not ours.width):
        remedy = "make sure that /sys/bus/pci can be read"
        yield Finding("unread", "its PCIe link could not be read", remedy, about)
        return
    if is_narrower(ours, theirs) or is_narrower(theirs, ours):
        evidence = f"its PCIe width is x{ours.width}, and expected to be x{theirs.width}"
        yield Finding("unexpected_pcie", evidence, _REMEDY, about)
    if _both_known_and_unequal(ours.max_generation, theirs.max_generation):
        generations = f"{ours.max_generation}, and expected to be {theirs.max_generation}"
        evidence = f"its highest PCIe generation is {generations}"
        yield Finding("unexpected_pcie", evidence, _REMEDY, about)


def _both_known_and_unequal(ours: object, theirs: object) -> bool:
    return bool(ours and theirs and ours != theirs)


def _fabric(machine: Topology, index: int, compared: Iterable[int]) -> str:
    """Each rack has its own UUID and clique, so only who shares one counts."""
    fabric = machine.devices[index].fabric
    if fabric is None or not fabric.cluster_uuid.strip("0-"):
        return "on no fabric that spans hosts"
    sharing = sum(machine.devices[other].fabric == fabric for other in compared)
    return f"on a fabric with {sharing - 1} of the other GPUs"


def _differs(link: Link, wanted: Link, has_like_slots: bool) -> bool:
    """A PCIe rate follows the slots, which are compared for themselves, and may be idle."""
    is_rate_firm = has_like_slots or link.kind != "pcie"
    return (
        link.kind != wanted.kind
        or wanted.count not in (None, link.count)
        or _both_known_and_unequal(link.pcie_path, wanted.pcie_path)
        or (is_rate_firm and _both_known_and_unequal(link.bandwidth, wanted.bandwidth))
    )


def _in_words(link: Link) -> str:
    details = [
        link.count and f"{link.count} bonded",
        link.bandwidth and f"{link.bandwidth:g} GB/s",
        link.pcie_path,
    ]
    return link.kind + (f" ({', '.join(map(str, filter(None, details)))})" if any(details) else "")
