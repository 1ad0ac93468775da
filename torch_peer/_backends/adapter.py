"""Back ends that are plain objects: the ones users register, and `torch.<type>` itself."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from _torch_peer.drivers.backend import Backend, no_devices
from _torch_peer.drivers.interface.naming import Identity
from _torch_peer.errors import InvalidDeviceError, NoDevicesError, PeerError
from _torch_peer.support.fork import unforkable
from torch_peer._backends.registry import calling_torch

REQUIRED_METHODS = ("device_count", "can_device_access_peer")


@contextmanager
def vendor_errors(action: str) -> Iterator[None]:
    """Raises whatever goes wrong in someone else's code as a PeerError."""
    try:
        yield
    except PeerError:
        raise
    except Exception as error:
        raise PeerError(f"{action} failed: {type(error).__name__}: {error}") from error


def grant_by_copy(device_type: str, device: int, peer: int) -> None:
    """A copy from `device` to `peer` makes torch's allocator grant access in that direction."""
    with vendor_errors(f"granting {device_type}:{device} access to {device_type}:{peer}"):
        source = torch.empty(1, device=f"{device_type}:{device}")
        torch.empty(1, device=f"{device_type}:{peer}").copy_(source)


class Adapter(Backend):
    def __init__(self, device_type: str, target: Any, source: str) -> None:
        self.device_type = device_type
        self.source = source
        self._target = target
        self._why_not_native: str | None = None

    def _call(self, method: str, *arguments: int) -> Any:
        # Positionally: each vendor names the parameters differently.
        outer = getattr(calling_torch, "now", False)
        calling_torch.now = True
        try:
            with vendor_errors(f"{method} of {self.source}"):
                return getattr(self._target, method)(*arguments)
        finally:
            calling_torch.now = outer

    def _yes_or_no(self, method: str, device: int, peer: int) -> bool:
        result = self._call(method, device, peer)
        if result not in (True, False):
            raise PeerError(f"{method} of {self.source} returned {result!r:.120}, not a bool")
        return bool(result)

    def _has(self, method: str) -> bool:
        return callable(getattr(self._target, method, None))

    def device_count(self) -> int:
        with vendor_errors(f"device_count of {self.source}"):
            count = operator.index(self._call("device_count"))
        if count <= 0:
            counts_none = f"{self.source} counts none"
            if self._why_not_native:
                raise NoDevicesError(f"{self._why_not_native}, and {counts_none}")
            raise no_devices(self.device_type, counts_none)
        return count

    def can_access(self, device: int, peer: int) -> bool:
        return self._yes_or_no("can_device_access_peer", device, peer)

    def has_atomics(self, device: int, peer: int) -> bool | None:
        method = "supports_peer_atomics"
        return self._yes_or_no(method, device, peer) if self._has(method) else None

    def current_device(self) -> int:
        if not self._has("current_device"):
            raise InvalidDeviceError(f"{self.source} has no current device: pass an index")
        with vendor_errors(f"current_device of {self.source}"):
            return operator.index(self._call("current_device"))

    def identity(self, device: int) -> Identity:
        if not self._has("get_device_properties"):
            return Identity()
        properties = self._call("get_device_properties", device)
        name, uuid = (getattr(properties, field, None) for field in ("name", "uuid"))
        uuid = None if uuid is None or not str(uuid).strip("0-") else str(uuid)  # zeros: unknown
        return Identity(uuid, None if name is None else str(name), uuid)

    def enable(self, device: int, peer: int) -> None:
        if not self._has("enable_peer_access"):
            return super().enable(device, peer)
        self._call("enable_peer_access", device, peer)

    def disable(self, device: int, peer: int) -> None:
        if not self._has("disable_peer_access"):
            return super().disable(device, peer)
        self._call("disable_peer_access", device, peer)


class TorchFallback(Adapter):
    def __init__(self, device_type: str, why_not_native: str | None = None) -> None:
        module = getattr(torch, device_type, None)
        if not all(hasattr(module, method) for method in REQUIRED_METHODS):
            raise InvalidDeviceError(
                f"device type {device_type!r} has no peer query: torch.{device_type}."
                "can_device_access_peer does not exist. Use cuda or xpu, import the package "
                "that adds the type to torch, or call register_backend"
            )
        super().__init__(device_type, module, f"torch.{device_type}")
        self.has_guarded_current_device = device_type == "cuda"
        self._why_not_native = why_not_native

    def _call(self, method: str, *arguments: int) -> Any:
        with unforkable(self.source):
            return super()._call(method, *arguments)

    def enable(self, device: int, peer: int) -> None:
        if self.device_type not in ("cuda", "xpu"):
            return super().enable(device, peer)
        grant_by_copy(self.device_type, device, peer)
