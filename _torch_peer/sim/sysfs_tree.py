"""Writes the simulated GPUs' part of sysfs, which csrc/sim/sysfs.cpp shows under /sys."""

import itertools
import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path

from ..machine_file import Machine
from ..model import PCIE_PATHS, Device, Topology, islands
from . import kfd_tree

_BAR1_BYTES = 256 << 20


def write(root: Path, machine: Machine) -> None:
    shutil.rmtree(root, ignore_errors=True)
    (root / "bus/pci/devices").mkdir(parents=True)
    topology = machine.topology
    (root / "class/kfd").mkdir(parents=True)  # always, so that no real GPU shows through
    if machine.vendor and machine.vendor.name == "amd":
        kfd_tree.write(root / "class/kfd/kfd/topology", topology)
        (render_nodes := root.parent / "dev/dri").mkdir(parents=True, exist_ok=True)
        for device in topology.devices:
            (render_nodes / f"renderD{128 + device.index}").touch()
    for module in machine.vendor.kernel_modules if machine.vendor else ():
        (root / "module" / module).mkdir(parents=True)
        version = machine.simulation.get("driver_version", 13000)
        (root / "module" / module / "version").write_text(f"simulated-{version}\n")
    for device, names in _places(topology) if machine.vendor else ():
        traits = topology._traits[device.index]
        folder = root / "devices" / names[0]
        for name in names[1:]:
            folder = _add(root, folder / name)
            if "acs" in traits and name != device.pci_address:
                (folder / "config").write_bytes(_config_with_acs())
        start = 0x38_0000_0000 + device.index * _BAR1_BYTES
        windows = (0, 0, 0), (start, start + _BAR1_BYTES - 1, 0x14220C)
        lines = (" ".join(f"0x{number:016x}" for number in window) for window in windows)
        (folder / "resource").write_text("\n".join(lines) + "\n")
        if "lost" in traits:
            (folder / "config").write_bytes(b"\xff" * 64)
        if "iommu" in traits:
            (folder / "iommu_group").mkdir(exist_ok=True)
            (folder / "iommu_group/type").write_text("DMA-FQ\n")
        if any(link.kind == "xelink" for link in topology._rows[device.index]):
            (folder / f"i915.iaf.{device.index}").mkdir()


def _add(root: Path, folder: Path) -> Path:
    if not folder.exists():
        folder.mkdir(parents=True)
        (folder / "config").write_bytes(bytes(64))  # all that a user other than root may read
        listed = root / "bus/pci/devices"
        (listed / folder.name).symlink_to(os.path.relpath(folder, listed))
    return folder


def _places(topology: Topology) -> Iterator[tuple[Device, list[str]]]:
    """Each GPU's folders, from the host bridge down. GPUs share as many as their paths imply."""
    first_on_card = {device.pci_address: device.index for device in reversed(topology.devices)}

    def group_numbers(farthest: str) -> dict[int, int]:
        near = PCIE_PATHS[: PCIE_PATHS.index(farthest) + 1]
        cards = sorted(first_on_card.values())
        groups = islands(cards, lambda a, b: topology._rows[a][b].pcie_path in near)
        return {member: group[0] for group in groups for member in group}

    host_bridges, outer, inner = map(group_numbers, ("PHB", "PXB", "PIX"))
    # In a domain of their own, so that they hide none of the host's real devices.
    addresses = (f"fffe:{n >> 5:02x}:{n & 31:02x}.0" for n in itertools.count())
    bridges: dict[tuple[int, ...], str] = {}
    for device in topology.devices:
        if device.pci_address is None:
            continue
        card = first_on_card[device.pci_address]
        place = host_bridges[card], outer[card], inner[card], card
        names = [f"pcifffe:{place[0]:02x}"]
        for depth in range(2, len(place) + 1):
            if place[:depth] not in bridges:
                bridges[place[:depth]] = next(addresses)
            names.append(bridges[place[:depth]])
        yield device, [*names, device.pci_address]


def _config_with_acs() -> bytes:
    """As root reads it: error reporting at 0x100, then ACS with its redirects on."""
    space = bytearray(4096)
    struct.pack_into("<I", space, 0x100, 0x148 << 20 | 0x1_0001)
    struct.pack_into("<IHH", space, 0x148, 0x1_000D, 0x1F, 0x1D)
    return bytes(space)
