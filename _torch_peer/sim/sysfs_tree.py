"""Writes the simulated GPUs' part of sysfs, which csrc/sim/sysfs.cpp shows under /sys."""

import dataclasses
import os
import shutil
import struct
from contextlib import suppress
from pathlib import Path

from _torch_peer.describe.machine_file import Machine
from _torch_peer.drivers import sysfs
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.model.topology import Device, Pcie
from _torch_peer.sim import kfd_tree
from _torch_peer.sim.pci_layout import Layout, Slot
from _torch_peer.support import ranges

_BAR1_BYTES = 256 << 20
_GPU_CLASS, _NIC_CLASS, _BRIDGE_CLASS = "0x030200", "0x020700", "0x060400"
# NCCL looks for a device two levels above its bus's folder. Here all buses share one such place.
_ANY_BUS = "bus/pci/devices/.buses/any"
# Counters do not start at zero, as on a host that has been up for a while.
_PAST_ERRORS = 7


def write(root: Path, machine: Machine) -> None:
    shutil.rmtree(root, ignore_errors=True)
    # Always, so that no real GPU or NIC shows through.
    for folder in "bus/pci/devices", "class/kfd", "class/infiniband", "class/pci_bus", "counters":
        (root / folder).mkdir(parents=True)
    (root / _ANY_BUS).mkdir(parents=True)
    vendor, topology = machine.vendor, machine.topology
    if vendor is None:
        return
    if vendor.name == "amd":
        kfd_tree.write(root / "class/kfd/kfd/topology", machine)
        for device in topology.devices:
            _put(root.parent / f"dev/dri/renderD{128 + device.index}", "")
    for module in vendor.naming.kernel_modules:
        (root / "bus/pci/drivers" / module).mkdir(parents=True)
    version = machine.simulation.get("driver_version", 13000)
    _put(root / "module" / vendor.naming.kernel_modules[0] / "version", f"simulated-{version}")
    layout = Layout(vendor, topology)
    folders = {a: _add_card(root, machine, vendor, layout, a) for a in layout.cards}
    for port, link in layout.uplinks.items():
        _put_link(root / "bus/pci/devices" / port, link)
    for device in topology.devices:
        if device.pci_address:
            _add_state(
                root,
                machine,
                vendor,
                device,
                folders[vendor.naming.card_address(device.pci_address)],
            )
    for name, slot in layout.nics().items():
        (root / "class/infiniband" / name).mkdir()
        card = _plug(root, slot, [layout.new_address()], _NIC_CLASS)
        _link(root / "class/infiniband" / name / "device", card)
        _link(card / "subsystem", root / "bus/pci")


def _add_card(root: Path, machine: Machine, vendor: Vendor, layout: Layout, address: str) -> Path:
    device = layout.cards[address]
    slot = layout.slots[device.index]
    own_bridges = [layout.new_address() for _ in range(2)] if vendor.links.own_bridge_makers else []
    folder = _plug(root, slot, [*own_bridges, address], _GPU_CLASS)
    _link(root / "bus/pci/drivers" / vendor.naming.kernel_modules[0] / address, folder)
    if device.cpus:
        _put(folder / "local_cpulist", ranges.as_text(device.cpus))
    outermost = folder.parents[1] if own_bridges else folder
    if own_bridges:
        _put(outermost / "vendor", f"{vendor.links.own_bridge_makers[0]:#06x}")
        _put_link(folder, Pcie(1, 1, 1, 1))  # as Intel's cards show, whatever their slot gives
    if device.pcie:
        # The card itself could use sixteen lanes. Its slot sets the limit.
        _put_link(outermost.parent, device.pcie)
        widest = device.pcie.max_width and max(device.pcie.max_width, 16)
        _put_link(outermost, dataclasses.replace(device.pcie, max_width=widest))
    start = 0x38_0000_0000 + device.index * _BAR1_BYTES
    windows = (0, 0, 0), (start, start + _BAR1_BYTES - 1, 0x14220C)
    _put(folder / "resource", "\n".join(" ".join(f"0x{n:016x}" for n in w) for w in windows))
    return folder


def _add_state(root: Path, machine: Machine, vendor: Vendor, device: Device, card: Path) -> None:
    """What one of a card's devices adds to its folder."""
    traits = machine.topology.traits(device.index)
    if "acs" in traits:
        for bridge in card.parents[: len(card.relative_to(root / "devices").parts) - 2]:
            (bridge / "config").write_bytes(_config_with_acs())
    if "lost" in traits:
        (card / "config").write_bytes(b"\xff" * 64)
    if "iommu" in traits:
        _put(card / "iommu_group/type", "DMA-FQ")
    # csrc/sim/link_faults.cpp raises the number that ends each of these files.
    link_counter, label = root / f"counters/of-link{device.index}", ""
    if any(link.kind == "xelink" for link in machine.topology.links_from(device.index).values()):
        link_counter = card / f"i915.iaf.{device.index}/sd.0/port.1/link_degrades"
    elif vendor.name == "amd":
        link_counter, label = card / "ras/xgmi_wafl_err_count", "ue: 0\nce: "
    counters = {
        "link": (link_counter, label),
        "pcie": (card / "aer_dev_correctable", "RxErr 0\nTOTAL_ERR_COR "),
    }
    for name, (path, text) in counters.items():
        _put(path, f"{text}{_PAST_ERRORS}")
        _link(root / f"counters/{name}{device.index}", path)


def _plug(root: Path, slot: Slot, addresses: list[str], device_class: str) -> Path:
    """Makes the folders down to a card's last function, and returns that."""
    folder = root / "devices" / slot.ancestors[0]
    node = -1 if slot.numa_node is None else slot.numa_node
    for name in [*slot.ancestors[1:], *addresses]:
        folder /= name
        if not folder.exists():
            folder.mkdir(parents=True)
            (folder / "config").write_bytes(bytes(64))  # all that a user other than root may read
            _link(root / "bus/pci/devices" / name, folder)
            (folder / "class").write_text(f"{_BRIDGE_CLASS}\n")
            (folder / "numa_node").write_text(f"{node}\n")
            with suppress(FileExistsError):
                _link(root / "class/pci_bus" / name[:-5], root / _ANY_BUS)
    _put(folder / "class", device_class)
    _put(folder / "numa_node", node)
    return folder


def _put_link(folder: Path, link: Pcie) -> None:
    for which, generation, width in (
        ("current", link.generation, link.width),
        ("max", link.max_generation, link.max_width),
    ):
        speed = f"{sysfs.LANE_SPEEDS[generation - 1]:.1f} GT/s PCIe" if generation else "Unknown"
        _put(folder / f"{which}_link_speed", speed)
        _put(folder / f"{which}_link_width", width or 255)


def _put(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{value}\n")


def _link(path: Path, target: Path) -> None:
    path.symlink_to(os.path.relpath(target, path.parent))


def _config_with_acs() -> bytes:
    """As root reads it: error reporting at 0x100, then ACS with its redirects on."""
    space = bytearray(4096)
    struct.pack_into("<I", space, 0x100, 0x148 << 20 | 0x1_0001)
    struct.pack_into("<IHH", space, 0x148, 0x1_000D, 0x1F, 0x1D)
    return bytes(space)
