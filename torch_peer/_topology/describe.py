"""Builds a Topology from the driver's answers and the wiring."""

import itertools
from collections.abc import Mapping, Sequence

from .._backends.base import Backend
from .._helper import process
from .model import Device, Link, Path, Topology, from_dict
from .wiring import Wiring, open_wiring

REFUSALS = {
    "chipset": "the driver does not support peer access on this chipset",
    "gpu": "the driver does not support peer access on this GPU model",
    "topology": "the GPUs are under different I/O hubs, and this chipset cannot route between them",
    "disabled": "peer access is switched off by a driver setting (NVreg_RegistryDwords)",
    "unsupported": "the driver does not support peer access between these two GPUs",
    "mig": "a MIG instance has peers only on its own GPU, and only from driver R570",
}


def describe(backend: Backend, indices: Sequence[int]) -> Topology:
    """Asks only about the given devices: on xpu, asking about a pair can run a copy."""
    identities = {index: backend.identity(index) for index in indices}
    with open_wiring(backend, identities) as wiring:
        devices = tuple(
            Device(index, name, wiring.printed_uuid(index), address, wiring.fabric(index))
            for index, (name, _, address) in identities.items()
        )
        paths = {(a, a): Path("same_card") for a in indices}
        for a, b in itertools.combinations(indices, 2):
            paths[a, b] = paths[b, a] = wiring.path(a, b)
        rows = tuple(
            tuple(_link(backend, wiring, a, b, paths[a, b]) for b in indices) for a in indices
        )
    return Topology(backend.device_type, devices, rows)


def _link(backend: Backend, wiring: Wiring, device: int, peer: int, path: Path) -> Link:
    if backend.can_access(device, peer):
        return Link(True, backend.has_atomics(device, peer), *path, None)
    if device == peer:
        return Link(False, False, *path, "a device is not its own peer")
    refusal = wiring.refusal(device, peer)
    reason = REFUSALS[refusal] if refusal else "the driver gives no access, and does not say why"
    if path.kind == "pcie":
        across = ", across CPU sockets" if path.pcie_path == "SYS" else ""
        reason += f"; only PCIe joins them{across}"
    return Link(False, False, *path, reason, refusal)


def describe_in_helper(
    device_types: Sequence[str],
    uuids: Sequence[str] | None = None,
    environment: Mapping[str, str] | None = None,
    timeout: float = process.DEFAULT_TIMEOUT,
) -> Topology:
    """Of the first type that has devices: all of them, or those of `uuids` that the helper sees."""
    plain = process.ask_once("describe", [device_types, uuids], environment, timeout)
    return from_dict(plain)
