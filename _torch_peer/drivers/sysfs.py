"""What Linux shows of PCI devices and kernel modules. Whatever cannot be read is None."""

import os
import re
import struct

from _torch_peer.support import ranges
from _torch_peer.support.host import read_line

#: GT/s per lane, from generation 1.
LANE_SPEEDS = (2.5, 5.0, 8.0, 16.0, 32.0, 64.0)

_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_HOST_BRIDGE = re.compile(r"pci[0-9a-f]{4,}:[0-9a-f]{2}")
_ACS_CAPABILITY = 0x000D
_ACS_REDIRECTS = 0b1100  # P2P request redirect, P2P completion redirect


def _folder(address: str) -> str:
    return f"/sys/bus/pci/devices/{address}"


def module_version(name: str) -> str | None:
    return read_line(f"/sys/module/{name}/version")


def _names_in(folder: str) -> list[str] | None:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return None


def entries(address: str, below: str = "") -> list[str] | None:
    """The names in a device's folder, or in one below it."""
    return _names_in(f"{_folder(address)}/{below}")


def bound_to(driver: str) -> list[str]:
    """The addresses of a kernel driver's devices."""
    return list(filter(_ADDRESS.fullmatch, _names_in(f"/sys/bus/pci/drivers/{driver}") or ()))


def number(address: str, file: str, label: str = "") -> int | None:
    """The number that a device's file holds, or that follows a label in it. -1 is None."""
    text = read_line(f"{_folder(address)}/{file}") or ""
    found = re.search(rf"(?m)^{label} *(0x[0-9a-f]+|0|[1-9][0-9]*)$", text)
    return int(found[1], 0) if found else None


def cpus(address: str) -> tuple[int, ...] | None:
    text = read_line(f"{_folder(address)}/local_cpulist") or ""
    return ranges.from_text(text) if re.fullmatch(ranges.PATTERN, text) else None


def link_generation(address: str, which: str) -> int | None:
    """`which` is "current" or "max". Kernels write "8 GT/s", "8.0 GT/s PCIe" or "Unknown"."""
    found = re.match(r"[0-9]+(\.[0-9])?", read_line(f"{_folder(address)}/{which}_link_speed") or "")
    speed = found and float(found[0])
    return LANE_SPEEDS.index(speed) + 1 if speed in LANE_SPEEDS else None


def link_width(address: str, which: str) -> int | None:
    """A device that has no link, or does not answer, reads as 0, 63 or 255."""
    lanes = number(address, f"{which}_link_width")
    return lanes if lanes and lanes <= 32 else None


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


def bar_bytes(address: str, bar: int) -> int | None:
    """The size of one of the windows through which other devices reach this one."""
    try:
        line = (read_line(f"{_folder(address)}/resource") or "").splitlines()[bar]
        start, end, _ = (int(word, 16) for word in line.split())
    except (IndexError, ValueError):
        return None
    return end - start + 1 if end else None


def _ancestry(folder: str) -> list[str]:
    names = os.path.realpath(folder).split("/")
    host_bridges = list(filter(_HOST_BRIDGE.fullmatch, names))
    devices = list(filter(_ADDRESS.fullmatch, names))
    return [host_bridges[0], *devices] if host_bridges and devices else []


def ancestry(address: str) -> list[str]:
    """The host bridge, the root port, two ports for each switch, and the device. Or nothing."""
    return _ancestry(_folder(address))


def bridges_above(address: str) -> list[str]:
    """Their addresses, from the root port down."""
    return ancestry(address)[1:-1]


def rdma_nics() -> dict[str, list[str]]:
    """The ancestry of each that is on PCI, by its name."""
    folder = "/sys/class/infiniband"
    found = {name: _ancestry(f"{folder}/{name}/device") for name in _names_in(folder) or ()}
    return {name: chain for name, chain in found.items() if chain}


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
    numbers = sorted(int(name) for name in _names_in(folder) or () if name.isdigit())
    texts = {n: read_line(f"{folder}/{n}/properties") for n in numbers}
    return {n: _table(text) for n, text in texts.items() if text}


def _table(text: str) -> dict[str, int]:
    rows = (line.split() for line in text.splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}
