"""What to try about a faulty pair, from what Linux shows in sysfs."""

import os
import struct
from collections.abc import Sequence

from .._host import read_line

PCI_DEVICES = "/sys/bus/pci/devices"

_ACS_CAPABILITY = 0x000D
_ACS_REDIRECTS = 0b1100  # P2P request redirect, P2P completion redirect


def advice(status: str, addresses: Sequence[str], pci_devices: str = PCI_DEVICES) -> str:
    folders = [os.path.realpath(os.path.join(pci_devices, address)) for address in addresses]
    tips = [_iommu(folders), _acs(folders)]
    if status == "timeout":
        tips.reverse()
    if status == "failed":
        tips.insert(0, "check that the driver supports peer access on these GPUs, and is stock")
    else:
        tips.append("try another driver release")
    return "To try: " + "; ".join(tip for tip in tips if tip)


def _iommu(folders: Sequence[str]) -> str | None:
    for folder in folders:
        mode = read_line(os.path.join(folder, "iommu_group", "type"))
        if mode and mode.startswith("DMA"):
            return (
                f"the IOMMU translates for {os.path.basename(folder)} (mode {mode}), so boot with "
                "iommu=pt or turn the IOMMU off"
            )
    if folders and all(os.path.isdir(folder) for folder in folders):
        return None
    return "check whether the IOMMU is on, and if so boot with iommu=pt or turn it off"


def _acs(folders: Sequence[str]) -> str | None:
    bridges = sorted({bridge for folder in folders for bridge in _bridges_above(folder)})
    states = {os.path.basename(bridge): _redirects(bridge) for bridge in bridges}
    redirecting = [name for name, state in states.items() if state]
    if redirecting:
        return f"ACS redirects peer traffic at {', '.join(redirecting)}, so turn ACS off there"
    if states and None not in states.values():
        return None
    return "check for ACS on the PCIe bridges (ACSCtl in 'sudo lspci -vvv'), and turn it off"


def _bridges_above(folder: str) -> list[str]:
    parent = os.path.dirname(folder)
    is_bridge = os.path.exists(os.path.join(parent, "config"))
    return [parent, *_bridges_above(parent)] if is_bridge and parent != folder else []


def _redirects(bridge: str) -> bool | None:
    """None if unknown: only root can read the extended configuration space."""
    try:
        with open(os.path.join(bridge, "config"), "rb") as file:
            space = file.read(4096)
    except OSError:
        return None
    if len(space) < 256:
        return None
    offset, seen = 0x100, set()
    while 0x100 <= offset <= len(space) - 8 and offset not in seen:
        seen.add(offset)
        header, _, control = struct.unpack_from("<IHH", space, offset)
        if header & 0xFFFF == _ACS_CAPABILITY:
            return bool(control & _ACS_REDIRECTS)
        offset = header >> 20 & 0xFFC
    return False
