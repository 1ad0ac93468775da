"""Finds PCIe links that are narrow or slow.

An idle card lowers its generation, and some drop lanes too. So a link is judged by a reading under
load, and without one only by what idling cannot explain. A narrow or slow slot lowers the link's
maximum too, and so is not found.

"Like" GPUs are those of the same name. What sets one apart from its likes is suspect.
"""

from collections.abc import Iterator, Sequence

from _torch_peer.drivers.pci import is_narrow, is_slow
from _torch_peer.health.examine import Examination
from _torch_peer.health.findings import Finding, of_device
from _torch_peer.model.topology import Pcie

_REMEDY = "reseat the card and any riser, and look at the slot's settings in the firmware"


def findings(node: Examination) -> Iterator[Finding]:
    """Yields at most one finding for each device."""
    devices = node.machine.topology.devices
    for device in devices:
        if device.index in node.integrated:  # its link is a placeholder, which carries nothing
            continue
        likes = [other for other in devices if other.name == device.name]
        if device.index in node.loaded_pcie:
            theirs = [node.loaded_pcie.get(other.index, other.pcie) for other in likes]
            yield from _under_load(device.index, node.loaded_pcie[device.index], _known(theirs))
        elif device.pcie:
            yield from _at_rest(device.index, device.pcie, _known([other.pcie for other in likes]))


def is_narrower(link: Pcie, other: Pcie) -> bool:
    """Whether a PCIe link has fewer lanes than another, in a way that idling cannot explain."""
    if not link.width or not other.width or link.width >= other.width:
        return False
    if link.width == link.max_width:  # its slot has no more
        return True
    # Some cards drop lanes along with their generation.
    awake = [generation for generation in (link.max_generation, other.generation) if generation]
    return link.generation is None or link.generation >= min(awake, default=0)


def _has_hidden_slot(link: Pcie) -> bool:
    """In a virtual machine, the maximum width is the card's own, and the slot may have less."""
    return link.generation is not None and link.max_generation is None


def _known(links: Sequence[Pcie | None]) -> list[Pcie]:
    return [link for link in links if link]


def _under_load(index: int, own: Pcie, likes: Sequence[Pcie]) -> Iterator[Finding]:
    shortfalls = []
    if is_narrow(own):
        shortfalls.append(f"x{own.width} of x{own.max_width}")
    if is_slow(own):
        shortfalls.append(f"generation {own.generation} of {own.max_generation}")
    if not shortfalls:
        return
    evidence = f"under load, its PCIe link runs at {' and '.join(shortfalls)}"

    widest = max(link.width or 0 for link in likes)
    newest = max(link.generation or 0 for link in likes)
    if is_narrow(own) and not _has_hidden_slot(own) and widest > (own.width or 0):
        yield of_device("pcie_narrow", f"{evidence}, and a like GPU has x{widest}", _REMEDY, index)
    elif is_slow(own) and newest > (own.generation or 0):
        evidence += f", and a like GPU has generation {newest}"
        yield of_device("pcie_slow", evidence, _REMEDY, index)
    else:
        yield of_device("pcie_below_maximum", evidence, _REMEDY, index)


def _at_rest(index: int, own: Pcie, likes: Sequence[Pcie]) -> Iterator[Finding]:
    if not is_narrow(own):
        return
    evidence = f"its PCIe link runs at x{own.width} of x{own.max_width}"
    for other in likes:
        if is_narrower(own, other) and not _has_hidden_slot(own):
            evidence += f", and a like GPU has x{other.width}"
            yield of_device("pcie_narrow", evidence, _REMEDY, index)
            return
    if not is_slow(own):  # otherwise it may only be idle
        yield of_device("pcie_below_maximum", evidence, _REMEDY, index)
