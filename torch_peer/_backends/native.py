"""The extension's own back ends. Helper processes use this file, so it does not import torch."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from .. import _C
from .._errors import MISSING_SYMBOL, DriverError
from .base import Backend, Identity, no_devices

Fact = TypeVar("Fact")

NATIVE_TYPES = ("cuda", "xpu")

_NO_DRIVER = ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY", "ZE_RESULT_ERROR_UNINITIALIZED")
# The Level Zero loader answers UNINITIALIZED for a function that the driver lacks.
_NOT_OFFERED = (
    MISSING_SYMBOL,
    "ZE_RESULT_ERROR_UNSUPPORTED_FEATURE",
    "ZE_RESULT_ERROR_UNINITIALIZED",
)


def if_offered(read: Callable[[], Fact]) -> Fact | None:
    """None where the driver does not have the call. Any other failure is raised."""
    try:
        return read()
    except DriverError as error:
        if error.name in _NOT_OFFERED:
            return None
        raise


def all_handles(device_type: str) -> range:
    """Starts the driver, and lists its devices by their numbers in the extension."""
    try:
        count = _C.device_count(device_type)
    except DriverError as error:
        if error.name in _NO_DRIVER:
            raise no_devices(device_type, error) from None
        raise
    if count == 0:
        raise no_devices(device_type, "the driver lists none")
    return range(count)


def torch_order(gpus: Sequence[tuple[int, bool]]) -> list[int]:
    """Which of these (platform, is integrated) GPUs torch lists.

    It takes the discrete ones of the first platform that has any, and integrated ones otherwise.
    """
    chosen = min(gpus, key=lambda gpu: gpu[::-1])
    return [handle for handle, gpu in enumerate(gpus) if gpu == chosen]


def dashed(uuid: bytes) -> str:
    digits = uuid.hex()
    return "-".join((digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]))


def uuid_of(device_type: str, handle: int) -> str:
    uuid = _C.uuid(device_type, handle)
    # xpu-smi prints the bytes last to first.
    return dashed(uuid[::-1] if device_type == "xpu" else uuid)


def handles_by_uuid(device_type: str) -> dict[str, int]:
    return {uuid_of(device_type, handle): handle for handle in all_handles(device_type)}


def normal_pci_address(text: str) -> str:
    """As sysfs spells it. CUDA and NVML pad the domain differently."""
    domain, _, rest = text.partition(":")
    return f"{int(domain, 16):04x}:{rest.lower()}"


class NativeBackend(Backend):
    def __init__(self, device_type: str, handles: Sequence[int] | None = None) -> None:
        """`handles` gives the extension's number for each index; by default, torch's order."""
        self.device_type = device_type
        self.source = f"torch_peer's {device_type} back end"
        self.process = os.getpid()
        self.handles = handles or torch_order(
            [
                (_C.platform(device_type, handle), _C.is_integrated(device_type, handle))
                for handle in all_handles(device_type)
            ]
        )

    def device_count(self) -> int:
        return len(self.handles)

    def can_access(self, device: int, peer: int) -> bool:
        return _C.can_access(self.device_type, self.handles[device], self.handles[peer])

    def has_atomics(self, device: int, peer: int) -> bool | None:
        pair = self.handles[device], self.handles[peer]
        return if_offered(lambda: _C.has_atomics(self.device_type, *pair))

    def current_device(self) -> int:
        return _C.current_device(self.device_type)

    def uuid(self, device: int) -> str:
        return uuid_of(self.device_type, self.handles[device])

    def identity(self, device: int) -> Identity:
        handle = self.handles[device]
        address = if_offered(lambda: _C.pci_address(self.device_type, handle))
        return Identity(
            if_offered(lambda: _C.name(self.device_type, handle)),
            if_offered(lambda: self.uuid(device)),
            normal_pci_address(address) if address else None,
        )
