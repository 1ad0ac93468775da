"""NVIDIA's wiring, read through nvidia-ml-py. NVML numbers GPUs its own way: join by UUID."""

import ctypes
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import pynvml

from _torch_peer.drivers.interface.links import ErrorCount
from _torch_peer.drivers.interface.naming import dashed, normal_pci_address
from _torch_peer.errors import DriverError, ErrorKind, InvalidDeviceError
from _torch_peer.model.topology import Fabric, Link, bare_link
from _torch_peer.support import log
from _torch_peer.support.fork import unforkable

# Spelled out, because nvidia-ml-py lacks some of these or, for READ, misdefines them.
MAX_LINKS = 36
FIELD_LINK_STATE, ACTIVE, ASLEEP = 165, 1, 2
FIELD_COMMON_SPEED, FIELD_LINK_SPEED = 90, 164
READ, WRITE, NVLINK = 0, 1, 2
STATUS_OK, STATUS_NOT_SUPPORTED = 0, 5
REMOTE_GPU, REMOTE_SWITCH, REMOTE_UNKNOWN = 0, 2, 255
FABRIC_NOT_SUPPORTED, FABRIC_COMPLETED, FABRIC_INFO_V2 = 0, 3, 0x02000024

PCIE_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
REFUSAL_CODES = {1: "chipset", 2: "gpu", 3: "topology", 4: "disabled", 5: "unsupported"}
#: GB/s of one link, by NVML's number for its version. Version 5 has links of more than one speed.
LINK_SPEEDS = {1: 20.0, 2: 25.0, 3: 25.0, 4: 25.0, 6: 25.0, 7: 50.0}
#: Each counter's fields for a whole GPU and for one link, and DCGM's tolerance for it. A GPU has
#: those of its own generation.
COUNTERS = {
    "NVLink replays": ((52,), (161,), 0),
    "NVLink recoveries": ((59,), (162, 215), 0),
    "NVLink CRC errors": ((38, 45), (163,), 100),
    "PCIe replays": ((94,), (), 80),
}

# The address of a far end that a virtual machine or container hides.
_UNPLACED = "ffffffff:ff:ff.0"

_KINDS = {
    "NVML_ERROR_DRIVER_NOT_LOADED": ErrorKind.ABSENT,
    "NVML_ERROR_FUNCTION_NOT_FOUND": ErrorKind.ABSENT,
    "NVML_ERROR_LIBRARY_NOT_FOUND": ErrorKind.ABSENT,
    "NVML_ERROR_NOT_FOUND": ErrorKind.ABSENT,
    "NVML_ERROR_ARGUMENT_VERSION_MISMATCH": ErrorKind.UNSUPPORTED,
    "NVML_ERROR_INVALID_ARGUMENT": ErrorKind.UNSUPPORTED,
    "NVML_ERROR_NOT_SUPPORTED": ErrorKind.UNSUPPORTED,
    "NVML_ERROR_GPU_IS_LOST": ErrorKind.LOST,
}
_ERROR_NAMES = {v: name for name, v in vars(pynvml).items() if name.startswith("NVML_ERROR_")}


class FabricInfo(ctypes.Structure):
    """nvmlGpuFabricInfo_v2_t. Each 12.x release of nvidia-ml-py misdeclares the UUID."""

    _fields_ = (
        ("version", ctypes.c_uint),
        ("clusterUuid", ctypes.c_ubyte * 16),
        ("status", ctypes.c_int),
        ("cliqueId", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
        ("healthMask", ctypes.c_uint),
    )


def required(function: Callable[..., Any], *arguments: object) -> Any:
    """A failure is raised with NVML's name for it."""
    try:
        result = function(*arguments)
    except pynvml.NVMLError as error:
        name = _ERROR_NAMES.get(error.value, "NVML error")
        message = f"{function.__name__} failed with {name} ({error.value})"
        raise DriverError(message, name, _KINDS.get(name, ErrorKind.OTHER)) from None
    return True if result is None else result


def optional(function: Callable[..., Any], *arguments: object) -> Any:
    """None where NVML has no such thing here."""
    try:
        return required(function, *arguments)
    except DriverError as error:
        if error.is_not_offered:
            return None
        raise


@contextmanager
def session() -> Iterator[None]:
    """NVML counts its users, and does not survive a fork."""
    if not hasattr(pynvml, "nvmlDeviceGetGpuFabricInfoV"):
        problem = (
            f"{pynvml.__file__} is too old, so links are unknown: run 'pip uninstall pynvml', "
            "then 'pip install --force-reinstall nvidia-ml-py'"
        )
        log.warn(problem)
        raise DriverError(problem)
    with unforkable("NVML"):
        required(pynvml.nvmlInit)
        log.debug("Started NVML through %s", pynvml.__file__)
        try:
            yield
        finally:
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
    #: The nominal GB/s of each.
    speed: float | None


def _number_in(field: Any) -> int | None:
    if field.nvmlReturn != 0:
        return None
    is_short = field.valueType == pynvml.NVML_VALUE_TYPE_UNSIGNED_INT
    return int(field.value.uiVal if is_short else field.value.ullVal)


def _nominal(megabytes: int) -> float:
    """Some GPUs report the signalling rate, which is up to 17/16 of the nominal one."""
    speed = megabytes / 1000
    round_figure = 25.0 * (speed // 25)
    return round_figure if speed <= round_figure * 1.07 else speed


def _is_degraded(health: int) -> bool:
    """In each field 0 means "not supported". The first four have 1 for a fault and 2 for none."""
    is_misconfigured, is_limited = health >> 8 & 15 > 1, health >> 18 & 7 == 2
    return is_misconfigured or is_limited or any(health >> at & 3 == 1 for at in (0, 2, 4, 6))


class NvmlGpu:
    """A GPU or MIG instance. Its methods need a session, and raise DriverError if NVML fails."""

    def __init__(self, handle: Any, uuid: str) -> None:
        self._handle = handle
        self.uuid = uuid
        # An instance does not inherit its parent's links, so it is asked nothing more.
        self.is_mig = uuid.startswith("MIG-")
        #: As of the last `fabric_state`.
        self.is_fabric_degraded = False

    @staticmethod
    def find(key: str, pci_address: str | None) -> "NvmlGpu":
        """By address first: the look-up by UUID fails for every GPU once any is lost."""
        try:
            card = pci_address and required(pynvml.nvmlDeviceGetHandleByPciBusId, pci_address)
            if card and required(pynvml.nvmlDeviceGetUUID, card) == f"GPU-{key}":
                return NvmlGpu(card, f"GPU-{key}")
        except DriverError as error:
            if error.kind == ErrorKind.LOST:
                raise
        for printed in (f"GPU-{key}", f"MIG-{key}"):
            try:
                handle = optional(pynvml.nvmlDeviceGetHandleByUUID, printed)
            except DriverError as error:  # it does not say which GPU it means
                raise DriverError(str(error), error.name) from None
            if handle is not None:
                return NvmlGpu(handle, printed)
        raise DriverError(f"NVML does not list GPU {key}", kind=ErrorKind.ABSENT)

    @staticmethod
    def with_nvml_index(index: int) -> "NvmlGpu":
        in_range = 0 <= operator.index(index) < 2**31
        handle = optional(pynvml.nvmlDeviceGetHandleByIndex, int(index)) if in_range else None
        uuid = None if handle is None else optional(pynvml.nvmlDeviceGetUUID, handle)
        if uuid is None:
            raise InvalidDeviceError(f"NVML has no GPU {index}: use the ids of 'nvidia-smi -L'")
        return NvmlGpu(handle, uuid)

    def fabric_state(self) -> Fabric | str | None:
        """The multi-node fabric that it has joined, or the trait that says why it has not."""
        info = FabricInfo(version=FABRIC_INFO_V2)
        read = pynvml.nvmlDeviceGetGpuFabricInfoV
        if self.is_mig or optional(read, self._handle, ctypes.byref(info)) is None:
            return None
        if info.state == FABRIC_NOT_SUPPORTED:
            return None
        if info.state != FABRIC_COMPLETED:
            return "fabric_pending"
        if info.status != 0:
            return "fabric_failed"
        self.is_fabric_degraded = _is_degraded(info.healthMask)
        # Hosts without multi-node NVLink report a completed fabric with a UUID of zeros.
        cluster = bytes(info.clusterUuid)
        return Fabric(dashed(cluster), info.cliqueId) if any(cluster) else None

    def route_to(self, peer: "NvmlGpu") -> tuple[Link, str | None]:
        """The route, and if its kind is unknown, why."""
        if self.is_mig or peer.is_mig:
            return bare_link(), "NVML does not describe the links of a MIG instance"
        pcie_path = None
        with suppress(DriverError):
            level = optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, self._handle, peer._handle)
            pcie_path = PCIE_PATHS.get(level)
        try:
            return self._route(peer, pcie_path), None
        except DriverError as error:
            return bare_link("unknown", None, pcie_path), str(error)

    def _route(self, peer: "NvmlGpu", pcie_path: str | None) -> Link:
        ours, theirs = self._ends, peer._ends
        if isinstance(ours, DriverError) or isinstance(theirs, DriverError):
            raise DriverError(str(ours if isinstance(ours, DriverError) else theirs))
        speed = ours.speed and theirs.speed and min(ours.speed, theirs.speed)
        if ours.gpus and theirs.gpus:
            direct = min(ours.gpus[peer._address], theirs.gpus[self._address])
            if direct:
                return bare_link("nvlink", direct, pcie_path, speed and speed * direct)
        # Live links say nothing about this pair: they may go to another GPU, or another switch.
        status = self._status(peer, NVLINK)
        if ours.switches and theirs.switches and status != STATUS_NOT_SUPPORTED:
            count = min(ours.switches, theirs.switches)
            return bare_link("nvswitch", count, pcie_path, speed and speed * count)
        if STATUS_OK in (status, peer._status(self, NVLINK)):
            return bare_link("nvlink", None, pcie_path)
        if ours.gpus[_UNPLACED] and theirs.gpus[_UNPLACED] and status != STATUS_NOT_SUPPORTED:
            raise DriverError("both have NVLinks whose far ends are hidden")
        if not pcie_path:
            raise DriverError("NVML withholds even the PCIe path, as it does under WSL")
        return bare_link("pcie", None, pcie_path)

    def grants(self, peer: "NvmlGpu") -> bool:
        return all(self._status(peer, capability) == STATUS_OK for capability in (READ, WRITE))

    def refusal(self, peer: "NvmlGpu") -> str | None:
        if self.is_mig or peer.is_mig:
            return "mig"
        return REFUSAL_CODES.get(self._status(peer, READ)) or REFUSAL_CODES.get(
            self._status(peer, WRITE)
        )

    def switch_links(self) -> int | None:
        ends = None if self.is_mig else self._ends
        return ends.switches if isinstance(ends, Ends) else None

    def error_counts(self) -> dict[str, ErrorCount]:
        counts = {}
        for name, (of_gpu, of_link, tolerance) in () if self.is_mig else COUNTERS.items():
            whole = self._fields([(field, 0) for field in of_gpu])
            read = whole or self._fields(list(itertools.product(of_link, range(MAX_LINKS))))
            if read:
                counts[name] = ErrorCount(sum(read.values()), tolerance)
        return counts

    def _fields(self, wanted: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
        """Those of the (field, link)s that this GPU has."""
        fields = wanted and optional(pynvml.nvmlDeviceGetFieldValues, self._handle, wanted)
        values = zip(wanted, map(_number_in, fields or ()), strict=False)
        return {key: value for key, value in values if value is not None}

    def _status(self, peer: "NvmlGpu", capability: int) -> Any:
        return optional(pynvml.nvmlDeviceGetP2PStatus, self._handle, peer._handle, capability)

    @functools.cached_property
    def _address(self) -> str:
        return _address_in(optional(pynvml.nvmlDeviceGetPciInfo, self._handle))

    @functools.cached_property
    def _ends(self) -> Ends | DriverError:
        """Read once for each GPU, not for each pair."""
        gpus: Counter[str] = Counter()
        switches = 0
        try:
            live, speed = self._live_links()
            for link in live:
                address = self._gpu_behind(link)
                if address is None:
                    switches += 1
                elif address:
                    gpus[address] += 1
        except DriverError as error:
            return error
        return Ends(gpus, switches, speed)

    def _live_links(self) -> tuple[list[int], float | None]:
        """Their numbers, and the nominal speed of one."""
        links = range(MAX_LINKS)
        wanted = [(FIELD_LINK_STATE, link) for link in links]
        read = self._fields([*wanted, (FIELD_COMMON_SPEED, 0), (FIELD_LINK_SPEED, 0)])
        states = {
            link: read.pop(key) for link in links if (key := (FIELD_LINK_STATE, link)) in read
        }
        if states:
            live = [link for link, state in states.items() if state in (ACTIVE, ASLEEP)]
        else:
            live = [n for n in links if optional(pynvml.nvmlDeviceGetNvLinkState, self._handle, n)]
        if megabytes := max(read.values(), default=0):
            return live, _nominal(megabytes)
        with suppress(DriverError, IndexError):
            version = required(pynvml.nvmlDeviceGetNvLinkVersion, self._handle, live[0])
            # Old drivers number versions from 5 another way. None of them reports a link asleep.
            is_clear = version < 5 or ASLEEP in states.values()
            return live, LINK_SPEEDS.get(version) if is_clear else None
        return live, None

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


def keys_of(nvml_indices: Sequence[int]) -> list[str]:
    with session():
        return [NvmlGpu.with_nvml_index(index).uuid.removeprefix("GPU-") for index in nvml_indices]


def all_on_nvlink(nvml_indices: Sequence[int]) -> bool:
    """Whether every pair has access both ways over NVLink. This does not start CUDA."""
    with session():
        gpus = [NvmlGpu.with_nvml_index(index) for index in nvml_indices]
        return all(
            a.route_to(b)[0].kind in ("nvlink", "nvswitch") and a.grants(b) and b.grants(a)
            for a, b in itertools.combinations(gpus, 2)
        )
