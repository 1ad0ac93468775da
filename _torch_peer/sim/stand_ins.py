"""Puts the stand-in libraries in the vendors' place, and tells them the machine."""

import functools
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from _torch_peer import built
from _torch_peer.describe.machine_file import Machine
from _torch_peer.model.topology import Device
from _torch_peer.sim import rates, registered, sysfs_tree
from _torch_peer.support import settings

# All are always present, so that no real GPU shows through.
_DRIVERS = {
    "libcuda.so.1": "_cuda",
    "libamdhip64.so.7": "_hip",
    "libnvidia-ml.so.1": "_nvml",
    "libze_loader.so.1": "_level_zero",
}
_PRELOADED = "libtorch_peer_runtime.so"


def _library(module: str) -> Path:
    return Path(built(os.path.dirname(os.path.abspath(__file__)), module))


@functools.cache
def functions() -> list[str]:
    """Those that a machine file can fail or delay, read from the libraries' symbol tables."""
    images = b"".join(_library(module).read_bytes() for module in _DRIVERS.values())
    return sorted(
        {
            name.decode()
            for name in re.findall(rb"\0((?:cu|hip|hiprtc|nvml|ze)[A-Z]\w+)(?=\0)", images)
        }
    )


def has_read_machine() -> bool:
    """Whether a stand-in in this process has been used. It then keeps its machine for good."""
    import ctypes

    for module in _DRIVERS.values():
        with suppress(OSError):
            loaded = ctypes.CDLL(str(_library(module)), os.RTLD_NOLOAD | os.RTLD_LAZY)
            if loaded.torch_peer_has_read_machine():
                return True
    return False


def link_libraries(folder: Path, base: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that make a new process load the stand-ins."""
    for soname, module in {**_DRIVERS, _PRELOADED: "_runtime"}.items():
        (folder / soname).symlink_to(_library(module))
    return {
        "LD_LIBRARY_PATH": _ahead_of(base, "LD_LIBRARY_PATH", folder),
        # By name, so that the path may hold spaces. Last, so that a sanitizer can stay first.
        "LD_PRELOAD": f"{base.get('LD_PRELOAD', '')} {_PRELOADED}".strip(),
        # For a program that finds the real loader first, through its own run path.
        "ZE_ENABLE_ALT_DRIVERS": str(folder / "libze_loader.so.1"),
    }


def _ahead_of(base: Mapping[str, str], name: str, value: object) -> str:
    return f"{value}:{base[name]}" if base.get(name) else str(value)


def write_machine(folder: Path, machine: Machine) -> dict[str, str]:
    """Writes what csrc/sim/machine.cpp reads, and returns the variables that point to it."""
    variables = {settings.SIMULATION: str(folder.resolve())}
    if machine.vendor is None:
        packages = registered.install(folder, machine)
        variables["PYTHONPATH"] = _ahead_of(os.environ, "PYTHONPATH", packages)
    (folder / "machine").write_text(" ".join(map(_word, _words(machine))) + "\n")
    (folder / "events").touch()
    sysfs_tree.write(folder / "sys", machine)
    return variables


def _words(machine: Machine) -> list[object]:
    vendor, topology, options = machine.vendor, machine.topology, machine.simulation
    calls = options.get("calls", [])
    devices = topology.devices if vendor else ()
    words: list[object] = [vendor.name if vendor else "", options.get("context_ms", 0)]
    words += [options.get("driver_version", 13000), options.get("imex_domain", 0)]
    words += [options.get("no_libnl", False), options.get("trace", False), len(devices), len(calls)]
    for device in devices:
        assert vendor
        cluster = (
            bytes.fromhex(device.fabric.cluster_uuid.replace("-", "")) if device.fabric else b""
        )
        traits = topology.traits(device.index) + ("mig",) * (device.uuid or "").startswith("MIG-")
        words += [vendor.naming.uuid_bytes(device.uuid), device.name or "", _pci_number(device)]
        words += [bool(device.fabric), cluster, device.fabric.clique_id if device.fabric else 0]
        words += [machine.free_mib.get(device.index, 16 << 10) << 20, ",".join(traits)]
    speeds = rates.speeds(machine)
    for device in devices:
        for peer, link in topology.links_from(device.index).items():
            words += [link.access, bool(link.atomics), link.count or 0]
            words += [round(speed * 1e6) for speed in speeds.get((device.index, peer), (0,) * 5)]
            words += [link.kind, link.pcie_path or "", link.refusal or ""]
            words += [machine.faults.get((device.index, peer), "")]
    for call in calls:
        words += [call["function"], call.get("error", 0), call.get("device", -1)]
        words += [call.get("skip", 0), call.get("times", -1), call.get("delay_ms", 0)]
    return words


def _pci_number(device: Device) -> int:
    if device.pci_address is None:
        return -1
    domain, bus, slot, function = (int(n, 16) for n in re.split("[:.]", device.pci_address))
    return domain << 16 | bus << 8 | slot << 3 | function


def _word(value: object) -> str:
    if isinstance(value, str):
        value = value.encode()
    return "x" + value.hex() if isinstance(value, bytes) else f"{value:d}"
