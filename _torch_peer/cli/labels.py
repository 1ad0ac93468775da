"""Short names that the commands share."""

from _torch_peer.drivers.link_kinds import FAST_LINKS
from _torch_peer.model.topology import Link

#: True if all is well, False if something is wrong, None if something could not be checked.
Health = bool | None

#: The labels that any vendor may have, in the legend's order.
COMMON = {
    "CARD": "the same card",
    "PIX": "one PCIe switch",
    "PXB": "several PCIe switches",
    "PHB": "a PCIe host bridge",
    "NODE": "several host bridges of one NUMA node",
    "SYS": "the interconnect between CPU sockets",
    "PCIe": "PCIe, by a path that is not known",
    "?": "a link that the driver does not describe",
}


def link_label(link: Link) -> str:
    if link.kind in FAST_LINKS:
        return FAST_LINKS[link.kind].label(link)[0]
    if link.kind == "pcie":
        return link.pcie_path or "PCIe"
    return "CARD" if link.kind == "same_card" else "?"


def legend(links: list[Link]) -> dict[str, str]:
    fast = {FAST_LINKS[link.kind].label(link)[1:] for link in links if link.kind in FAST_LINKS}
    used = set(map(link_label, links))
    return dict(sorted(fast)) | {label: text for label, text in COMMON.items() if label in used}


def printable(name: str | None) -> str:
    """Names come from drivers and files. Control characters must not reach a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name or "unknown")
