"""NVIDIA: the CUDA driver, and NVML for the wiring."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import TYPE_CHECKING

from .. import _C, log, sysfs
from ..errors import DriverError, ErrorKind, InvalidDeviceError, MachineFileError, PeerError
from ..fork import unforkable
from ..vendor import (
    DASHED_UUID,
    LOST,
    Changes,
    Collectives,
    ErrorCount,
    FabricTerms,
    FastLink,
    Identity,
    Route,
    TraitFinding,
    TransferSetUp,
    Vendor,
    Wiring,
    if_offered,
)

if TYPE_CHECKING:
    from ..model import Device, Fabric, Link, Topology
    from . import nvml

MASK = "CUDA_VISIBLE_DEVICES"
ALLOW_MPS = "TORCH_PEER_ALLOW_MPS"
MAX_LINKS = 36

_LINK_ERRORS = "look for Xid errors in the kernel log, and at 'nvidia-smi nvlink -e'"
_REFUSALS = {
    "chipset": "the driver does not support peer access on this chipset",
    "gpu": "the driver does not support peer access on this GPU model",
    "topology": "the GPUs are under different I/O hubs, and this chipset cannot route between them",
    "disabled": "peer access is switched off by a driver setting (NVreg_RegistryDwords)",
    "unsupported": "the driver does not support peer access between these two GPUs",
    "mig": "a MIG instance has peers only on its own GPU, and only from driver R570",
}
_MANAGER = "look at nvidia-fabricmanager, which on a rack runs in the switch trays"
_TRAITS = {
    "exclusive": None,
    "links_asleep": None,
    "mps": None,
    "fabric_failed": f"failed to join the NVLink fabric: {_MANAGER}",
    "fabric_pending": f"is still waiting to join the NVLink fabric: {_MANAGER}",
    "fabric_degraded": f"reports a degraded or misconfigured NVLink fabric: {_MANAGER}",
    "no_imex": (
        "cannot use fabric handles: look at the nvidia-imex daemon, and at access to "
        "/dev/nvidia-caps-imex-channels"
    ),
}
_SPLIT_ADVICE = (
    "To try: put the hosts in one IMEX domain (see 'nvidia-imex-ctl -N'), and give the pods one "
    "IMEX channel, as a ComputeDomain does"
)
_FABRIC_STATE = "read the Fabric section of 'nvidia-smi -q'"
_TRAIT_FINDINGS = {
    "fabric_failed": TraitFinding("fabric_failed", f"{_FABRIC_STATE}, and restart the manager"),
    "fabric_pending": TraitFinding("fabric_pending", "check again once the manager has started"),
    "fabric_degraded": TraitFinding("fabric_degraded", f"{_FABRIC_STATE}; {_LINK_ERRORS}"),
    "no_imex": TraitFinding("fabric_handles", "nothing, if no job spans hosts"),
}


def _label(link: Link) -> tuple[str, str, str]:
    return f"NV{link.count or ''}", "NVn", "n bonded NVLinks, direct or through NVSwitch"


_FAST_LINKS = {
    "nvlink": FastLink(_label, f"{_LINK_ERRORS}; reseat the NVLink bridge, if there is one"),
    "nvswitch": FastLink(
        _label, f"{_LINK_ERRORS}; read the log of nvidia-fabricmanager", hub="NVSwitch"
    ),
}


def _nvml() -> ModuleType:
    """Loaded on first use, as nvidia-ml-py is slow to import and most helpers do without it."""
    try:
        with unforkable("an import"):
            from . import nvml
    except ImportError as error:
        raise DriverError(f"{error}: install nvidia-ml-py", kind=ErrorKind.ABSENT) from None
    return nvml


def _is_mig(printed_name: str | None) -> bool:
    return (printed_name or "").startswith("MIG-")


class Nvidia(Vendor):
    name = "nvidia"
    device_type = "cuda"
    torch_build = "cuda"
    masks = (MASK,)
    kernel_modules = ("nvidia",)
    fast_links = _FAST_LINKS
    refusals = _REFUSALS
    traits = _TRAITS
    trait_findings = _TRAIT_FINDINGS
    reports_pcie_paths = True
    peer_limit = 8
    collectives = Collectives(
        "NCCL", ("LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS")
    )
    uuid_pattern = f"(GPU-|MIG-)?{DASHED_UUID}"
    fabric = FabricTerms("NVLink fabric", "nvswitch", "no_imex", _SPLIT_ADVICE)
    transfer = TransferSetUp(
        "ipc_open",
        "opening the owner's memory by IPC",
        ("copy", "kernel"),
        driver_stages_copies=True,
    )

    def serves(self, torch_version: Mapping[str, object]) -> bool:
        return not torch_version.get("hip")

    def mask_for(self, handles: Sequence[int], devices: Sequence[Device]) -> tuple[str, str]:
        if MASK not in os.environ:
            return MASK, ",".join(map(str, handles))
        # The driver lists a mask's entries in order. Numbers if possible: frameworks assume them.
        entries = os.environ[MASK].split(",")
        chosen = [entry.strip() for handle in handles for entry in entries[handle : handle + 1]]
        are_numbers = len(chosen) == len(handles) and all(map(str.isdecimal, chosen))
        return MASK, ",".join(chosen if are_numbers else (device.uuid or "" for device in devices))

    def driver_version(self, identity: str) -> str:
        major, rest = divmod(int(identity.split()[0]), 1000)
        return f"CUDA {major}.{rest // 10}"

    def printed_name(self, key: str) -> str:
        # Without NVML, only the mask tells a MIG instance from a GPU.
        return f"MIG-{key}" if f"MIG-{key[:8]}" in os.environ.get(MASK, "") else f"GPU-{key}"

    @contextmanager
    def wiring(self, identities: Mapping[int, Identity]) -> Iterator[Wiring]:
        with ExitStack() as stack:
            yield _NvmlWiring(self, identities, stack)

    def physical_keys(self, physical_ids: Sequence[int]) -> list[str]:
        return _nvml().keys_of(physical_ids)  # type: ignore[no-any-return]

    def all_on_fast_links(self, physical_ids: Sequence[int]) -> bool:
        return bool(_nvml().all_on_nvlink(physical_ids))

    def has_physical_gpus(self) -> bool:
        with suppress(DriverError, InvalidDeviceError):
            return bool(self.physical_keys([0]))
        return False

    def expose(
        self, own: str, printed_names: Sequence[str], visible_under: Changes | None
    ) -> Changes:
        return {MASK: ",".join(dict.fromkeys(printed_names))}

    def isolation(self, printed_name: str) -> str | None:
        if _is_mig(printed_name):
            return "it is a MIG instance, and IPC cannot cross MIG instances"
        return None

    def check_safe_to_test(self, handle: int) -> None:
        under_mps = if_offered(lambda: _C.shares_server(self.name, handle))
        if under_mps is None:  # an older driver: look for the daemon's pipe
            pipes = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
            under_mps = os.path.exists(os.path.join(pipes, "control"))
        if under_mps and os.environ.get(ALLOW_MPS) != "1":
            raise PeerError(
                "it is shared through MPS, where a test that goes wrong can end other jobs; "
                f"set {ALLOW_MPS}=1 to test it anyway"
            )

    def advice_for(self, error_name: str, pci_addresses: Sequence[str]) -> str | None:
        if error_name != "CUDA_ERROR_MAP_FAILED":
            return None
        sizes = {address: sysfs.bar_bytes(address, 1) for address in pci_addresses}
        known = [f"{size >> 20} MiB on {address}" for address, size in sizes.items() if size]
        now = f"BAR1 is {' and '.join(known)}" if known else "'nvidia-smi -q' shows BAR1's size"
        return (
            "turn on Resizable BAR in the firmware, as a patched consumer driver needs BAR1 to "
            f"cover the GPU's memory ({now})"
        )

    def check_machine(self, machine: Topology) -> None:
        devices = machine.devices
        for first, second in itertools.combinations(devices, 2):
            both_mig = _is_mig(first.uuid) and _is_mig(second.uuid)
            if first.pci_address == second.pci_address and not both_mig:
                raise MachineFileError(
                    f"devices[{second.index}].pci_address repeats that of devices[{first.index}], "
                    "which only MIG instances may do"
                )
        counts = [0] * len(devices)
        for (a, b), link in machine._peer_links().items():
            where = f"the link from {a} to {b} has the kind {link.kind}"
            if link.kind == "nvswitch" and not link.count:
                raise MachineFileError(f"{where}, so it needs a count")
            if link.kind == "pcie" and not link.pcie_path:
                raise MachineFileError(f"{where}, so it needs a pcie_path")
            if link.kind == "same_card" and devices[a].pci_address != devices[b].pci_address:
                raise MachineFileError(f"{where}, but two PCI addresses")
            counts[a] += (link.count or 0) if link.kind == "nvlink" else 0
            if counts[a] > MAX_LINKS:
                raise MachineFileError(f"device {a} has a count of NVLinks above {MAX_LINKS}")


class _NvmlWiring(Wiring):
    """What NVML cannot give for a GPU is unknown for that GPU alone."""

    def __init__(
        self, vendor: Nvidia, identities: Mapping[int, Identity], session: ExitStack
    ) -> None:
        super().__init__(identities)
        self._vendor = vendor
        self._gpus: dict[int, nvml.Gpu] = {}
        self._failures: dict[int, DriverError] = {}
        self._fabric_states: dict[int, Fabric | str | DriverError | None] = {}
        try:
            session.enter_context(_nvml().session())
        except DriverError as error:
            # Whatever NVML says at its start, it does not say which GPU it means.
            kind = ErrorKind.OTHER if error.kind == ErrorKind.LOST else error.kind
            failure = DriverError(f"NVML cannot be used: {error}", error.name, kind)
            self._failures = dict.fromkeys(identities, failure)
            return
        for device, identity in identities.items():
            try:
                self._gpus[device] = _nvml().Gpu.find(identity.key or "", identity.pci_address)
            except DriverError as error:
                self._failures[device] = error

    def printed_uuid(self, device: int) -> str | None:
        if device in self._gpus:
            return self._gpus[device].uuid
        key = self.identities[device].key
        return key and self._vendor.printed_name(key)

    def fabric(self, device: int) -> Fabric | None:
        state = self._fabric_state(device)
        return None if isinstance(state, (str, DriverError)) else state

    def failure(self, device: int) -> DriverError | None:
        state = self._fabric_state(device)
        return state if isinstance(state, DriverError) else None

    def traits(self, device: int) -> tuple[str, ...]:
        state = self._fabric_state(device)
        if isinstance(state, DriverError):
            return (LOST,) if state.kind == ErrorKind.LOST else ()
        if isinstance(state, str):
            return (state,)
        return ("fabric_degraded",) if self._gpus[device].is_fabric_degraded else ()

    def switch_links(self, device: int) -> int | None:
        return self._gpus[device].switch_links() if device in self._gpus else None

    def error_counts(self, device: int) -> dict[str, ErrorCount]:
        with suppress(KeyError, DriverError):
            return self._gpus[device].error_counts()
        return {}

    def _fabric_state(self, device: int) -> Fabric | str | DriverError | None:
        if device not in self._fabric_states:
            try:
                state = self._failures.get(device) or self._gpus[device].fabric_state()
            except DriverError as error:
                log.debug("The fabric of device %d is unknown: %s", device, error)
                state = error
            self._fabric_states[device] = state
        return self._fabric_states[device]

    def route_between_cards(self, device: int, peer: int) -> Route:
        for end in (device, peer):
            if end in self._failures:
                return self.unknown(device, peer, self._failures[end])
        route, doubt = self._gpus[device].route_to(self._gpus[peer])
        return self.unknown(device, peer, doubt, route.pcie_path) if doubt else route

    def refusal(self, device: int, peer: int) -> str | None:
        with suppress(KeyError, DriverError):
            return self._gpus[device].refusal(self._gpus[peer])
        return None
