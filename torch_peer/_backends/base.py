"""What the rest of the package asks of a device type. Indices are torch's."""

import os
from abc import ABC, abstractmethod
from typing import NamedTuple

from .._errors import NoDevicesError, PeerError

_MASKS = {
    "cuda": ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "xpu": ("ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY", "ONEAPI_DEVICE_SELECTOR"),
}


def visibility(device_type: str) -> str:
    """The end of an error message: the variables that may be hiding devices."""
    masks = [
        f"{name}={os.environ[name]!r}" for name in _MASKS.get(device_type, ()) if name in os.environ
    ]
    return f" ({', '.join(masks)})" if masks else ""


def no_devices(device_type: str, cause: object) -> NoDevicesError:
    return NoDevicesError(f"no {device_type} device is visible{visibility(device_type)}: {cause}")


class Identity(NamedTuple):
    name: str | None = None
    uuid: str | None = None  # without NVIDIA's "GPU-" or "MIG-"
    pci_address: str | None = None


class Backend(ABC):
    device_type: str
    #: Who answers, for reports.
    source: str
    #: Whether the current device is torch.cuda.current_device(), on which Dynamo guards.
    follows_torch_cuda = False

    @abstractmethod
    def device_count(self) -> int:
        """At least one; otherwise it raises NoDevicesError."""

    @abstractmethod
    def can_access(self, device: int, peer: int) -> bool: ...

    @abstractmethod
    def current_device(self) -> int: ...

    @abstractmethod
    def identity(self, device: int) -> Identity: ...

    @abstractmethod
    def has_atomics(self, device: int, peer: int) -> bool | None:
        """Asked only of pairs with access. None if unknown."""

    def enable(self, device: int, peer: int) -> None:
        raise PeerError(f"{self.source} has no way to enable peer access")

    def disable(self, device: int, peer: int) -> None:
        raise PeerError(f"{self.source} has no way to disable peer access")
