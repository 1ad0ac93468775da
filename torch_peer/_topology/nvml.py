"""NVIDIA's wiring, read through nvidia-ml-py. NVML numbers GPUs its own way: join by UUID."""

import ctypes
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import pynvml

from .._backends.native import dashed, normal_pci_address
from .._errors import DriverError
from .._fork import unforkable
from .model import Fabric, Path

# Spelled out, because nvidia-ml-py lacks some of these or, for READ, misdefines them.
MAX_LINKS = 36
FIELD_LINK_STATE, ACTIVE, ASLEEP = 165, 1, 2
READ, WRITE, NVLINK = 0, 1, 2
STATUS_OK, STATUS_NOT_SUPPORTED = 0, 5
REMOTE_GPU, REMOTE_SWITCH, REMOTE_UNKNOWN = 0, 2, 255
FABRIC_COMPLETED, FABRIC_INFO_V2 = 3, 0x02000024

PCIE_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
REFUSALS = {1: "chipset", 2: "gpu", 3: "topology", 4: "disabled", 5: "unsupported"}

# The address of a far end that a virtual machine or container hides.
_UNPLACED = "ffffffff:ff:ff.0"

_ABSENT = {
    getattr(pynvml, f"NVML_ERROR_{name}", None)
    for name in (
        "ARGUMENT_VERSION_MISMATCH",
        "DRIVER_NOT_LOADED",
        "FUNCTION_NOT_FOUND",
        "INVALID_ARGUMENT",
        "LIBRARY_NOT_FOUND",
        "NOT_FOUND",
        "NOT_SUPPORTED",
    )
}


def optional(function: Callable[..., Any], *arguments: object) -> Any:
    """None where NVML has no such thing here. A real failure is raised with NVML's name for it."""
    try:
        result = function(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _ABSENT:
            return None
        names = (n for n, v in vars(pynvml).items() if n[:11] == "NVML_ERROR_" and v == error.value)
        name = next(names, "NVML error")
        raise DriverError(f"{function.__name__} failed with {name} ({error.value})", name) from None
    return True if result is None else result


@contextmanager
def session() -> Iterator[bool]:
    """Yields whether this machine has NVML, which counts its users and does not survive a fork."""
    if not hasattr(pynvml, "nvmlDeviceGetGpuFabricInfoV"):
        problem = (
            f"{pynvml.__file__} is too old, so links are unknown: run 'pip uninstall pynvml', "
            "then 'pip install --force-reinstall nvidia-ml-py'"
        )
        warnings.warn(problem, stacklevel=1)
        raise DriverError(problem, "NVML_BINDINGS_TOO_OLD")
    with unforkable("NVML"):
        started = bool(optional(pynvml.nvmlInit))
        try:
            yield started
        finally:
            if started:
                with suppress(pynvml.NVMLError):
                    pynvml.nvmlShutdown()


def _address_in(pci: Any) -> str:
    """Empty if there is none, or it is unprintable, as a switch's can be."""
    try:
        return "" if pci is None else normal_pci_address(pci.busId)
    except ValueError:
        return ""


class Ends(NamedTuple):
    """Where a GPU's live NVLinks go."""

    gpus: Counter[str]
    switches: int


class Gpu:
    """A GPU or MIG instance. Its methods need a session, and raise DriverError if NVML fails."""

    def __init__(self, handle: Any, uuid: str) -> None:
        self._handle = handle
        self.uuid = uuid
        # An instance does not inherit its parent's links, so it is asked nothing more.
        self.is_mig = uuid.startswith("MIG-")

    @staticmethod
    def with_uuid(uuid: str) -> "Gpu | None":
        for printed in (f"GPU-{uuid}", f"MIG-{uuid}"):
            handle = optional(pynvml.nvmlDeviceGetHandleByUUID, printed)
            if handle is not None:
                return Gpu(handle, printed)
        return None

    @staticmethod
    def with_nvml_index(index: int) -> "Gpu | None":
        in_range = 0 <= index < 2**31
        handle = optional(pynvml.nvmlDeviceGetHandleByIndex, index) if in_range else None
        uuid = None if handle is None else optional(pynvml.nvmlDeviceGetUUID, handle)
        return None if uuid is None else Gpu(handle, uuid)

    def fabric(self) -> Fabric | None:
        if self.is_mig:
            return None
        info = (
            getattr(pynvml, "c_nvmlGpuFabricInfo_v2_t", None) or pynvml.c_nvmlGpuFabricInfoV_t
        )()
        info.version = FABRIC_INFO_V2
        if optional(pynvml.nvmlDeviceGetGpuFabricInfoV, self._handle, ctypes.byref(info)) is None:
            return None
        cluster = bytes(info.clusterUuid)
        # Hosts without multi-node NVLink report a completed fabric with a UUID of zeros.
        joined = info.state == FABRIC_COMPLETED and info.status == 0 and any(cluster)
        return Fabric(dashed(cluster), info.cliqueId) if joined else None

    def path_to(self, peer: "Gpu") -> Path:
        """Whatever cannot be read is unknown."""
        if self.is_mig or peer.is_mig:
            return Path()
        pcie_path = None
        with suppress(DriverError):
            level = optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, self._handle, peer._handle)
            pcie_path = PCIE_PATHS.get(level)
        with suppress(DriverError):
            if self._ends is not None and peer._ends is not None:
                return self._path_by_links(self._ends, peer, peer._ends, pcie_path)
        return Path("unknown", None, pcie_path)

    def _path_by_links(self, ours: Ends, peer: "Gpu", theirs: Ends, pcie_path: str | None) -> Path:
        if ours.gpus and theirs.gpus:
            direct = min(ours.gpus[peer._address], theirs.gpus[self._address])
            if direct:
                return Path("nvlink", direct, pcie_path)
        # Live links say nothing about this pair: they may go to another GPU, or another switch.
        status = self._status(peer, NVLINK)
        if ours.switches and theirs.switches and status != STATUS_NOT_SUPPORTED:
            return Path("nvswitch", min(ours.switches, theirs.switches), pcie_path)
        if STATUS_OK in (status, peer._status(self, NVLINK)):
            return Path("nvlink", None, pcie_path)
        if ours.gpus[_UNPLACED] and theirs.gpus[_UNPLACED] and status != STATUS_NOT_SUPPORTED:
            return Path("unknown", None, pcie_path)
        # Where even the PCIe path is withheld, as under WSL, missing NVLinks prove nothing.
        return Path("pcie" if pcie_path else "unknown", None, pcie_path)

    def grants(self, peer: "Gpu") -> bool:
        return all(self._status(peer, capability) == STATUS_OK for capability in (READ, WRITE))

    def refusal(self, peer: "Gpu") -> str | None:
        if self.is_mig or peer.is_mig:
            return "mig"
        return REFUSALS.get(self._status(peer, READ)) or REFUSALS.get(self._status(peer, WRITE))

    def _status(self, peer: "Gpu", capability: int) -> Any:
        return optional(pynvml.nvmlDeviceGetP2PStatus, self._handle, peer._handle, capability)

    @functools.cached_property
    def _address(self) -> str:
        return _address_in(optional(pynvml.nvmlDeviceGetPciInfo, self._handle))

    @functools.cached_property
    def _ends(self) -> Ends | None:
        """Read once for each GPU, not for each pair. None if it cannot be read."""
        gpus: Counter[str] = Counter()
        switches = 0
        with suppress(DriverError):
            for link in self._live_links():
                address = self._gpu_behind(link)
                if address is None:
                    switches += 1
                elif address:
                    gpus[address] += 1
            return Ends(gpus, switches)
        return None

    def _live_links(self) -> list[int]:
        links = range(MAX_LINKS)
        wanted = [(FIELD_LINK_STATE, link) for link in links]
        fields = optional(pynvml.nvmlDeviceGetFieldValues, self._handle, wanted) or ()
        states = {link: f.value.uiVal for link, f in enumerate(fields) if f.nvmlReturn == 0}
        if states:
            return [link for link, state in states.items() if state in (ACTIVE, ASLEEP)]
        return [n for n in links if optional(pynvml.nvmlDeviceGetNvLinkState, self._handle, n)]

    def _gpu_behind(self, link: int) -> str | None:
        """The PCI address of the GPU at the far end, None for a switch, "" for anything else."""
        remote = optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, self._handle, link)
        if remote == REMOTE_SWITCH:
            return None
        pci = optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, self._handle, link)
        address = _address_in(pci)
        if remote in (None, REMOTE_UNKNOWN):
            # As NCCL does, take an end that is no known GPU for a switch.
            known = address and optional(pynvml.nvmlDeviceGetHandleByPciBusId, pci.busId)
            return address if known else None
        return address if remote == REMOTE_GPU else ""
