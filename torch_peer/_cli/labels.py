"""Short names that the text and the drawing share."""

from .._topology.model import Link

LEGEND = {
    "NVn": "n bonded NVLinks, direct or through NVSwitch",
    "XL": "a direct Xe Link",
    "XL*": "Xe Link, through another tile",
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
    if link.kind in ("nvlink", "nvswitch"):
        return f"NV{link.count or ''}"
    if link.kind == "xelink":
        return "XL" if link.count else "XL*"
    if link.kind == "pcie":
        return link.pcie_path or "PCIe"
    return "CARD" if link.kind == "same_card" else "?"


def printable(name: str | None) -> str:
    """Names come from drivers and files. Control characters must not reach a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name or "unknown")
