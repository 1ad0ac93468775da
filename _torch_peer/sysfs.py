"""What Linux shows of PCI devices and kernel modules. Whatever cannot be read is None."""

import os
import struct

from .host import read_line

_ACS_CAPABILITY = 0x000D
_ACS_REDIRECTS = 0b1100  # P2P request redirect, P2P completion redirect


def _folder(address: str) -> str:
    return f"/sys/bus/pci/devices/{address}"


def module_version(name: str) -> str | None:
    return read_line(f"/sys/module/{name}/version")


def entries(address: str) -> list[str] | None:
    """The names in a device's folder."""
    try:
        return os.listdir(_folder(address))
    except OSError:
        return None


def iommu_mode(address: str) -> str | None:
    """Such as "DMA-FQ" or "identity", and "off" for a device that is in no IOMMU group."""
    names = entries(address)
    if names is not None and "iommu_group" not in names:
        return "off"
    return read_line(f"{_folder(address)}/iommu_group/type")


def has_left_the_bus(address: str) -> bool | None:
    """A device that does not answer reads as all ones."""
    try:
        with open(f"{_folder(address)}/config", "rb", buffering=0) as file:
            return file.read(16) == b"\xff" * 16
    except OSError:
        return None


def bar_bytes(address: str, number: int) -> int | None:
    """The size of one of the windows through which other devices reach this one."""
    try:
        line = (read_line(f"{_folder(address)}/resource") or "").splitlines()[number]
        start, end, _ = (int(word, 16) for word in line.split())
    except (IndexError, ValueError):
        return None
    return end - start + 1 if end else None


def bridges_above(address: str) -> list[str]:
    """Their addresses, from the root port down."""
    path = os.path.realpath(_folder(address)).split("/")
    return [name for name in path[:-1] if name.count(":") == 2 and "." in name]


def acs_redirects(bridge: str) -> bool | None:
    """Only root can read the extended configuration space, where this is."""
    try:
        with open(f"{_folder(bridge)}/config", "rb") as file:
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


def numbered_tables(folder: str) -> dict[int, dict[str, int]]:
    """The lines of "name number" in each folder/N/properties that can be read, in order."""
    try:
        numbers = sorted(int(name) for name in os.listdir(folder) if name.isdigit())
    except OSError:
        return {}
    texts = {number: read_line(f"{folder}/{number}/properties") for number in numbers}
    return {number: _table(text) for number, text in texts.items() if text}


def _table(text: str) -> dict[str, int]:
    rows = (line.split() for line in text.splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}
