"""What the rest of the package asks of a device type. Indices are torch's."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

from _torch_peer.drivers import vendors
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.errors import NoDevicesError, PeerError

if TYPE_CHECKING:
    from _torch_peer.drivers.interface.naming import Identity


def visibility(device_type: str) -> str:
    """The end of an error message: the variables that may be hiding devices."""
    masks = [
        f"{name}={os.environ[name]!r}"
        for name in vendors.masks_of(device_type)
        if name in os.environ
    ]
    return f" ({', '.join(masks)})" if masks else ""


def no_devices(device_type: str, cause: object) -> NoDevicesError:
    return NoDevicesError(f"no {device_type} device is visible{visibility(device_type)}: {cause}")


class Backend(ABC):
    device_type: str
    #: Who answers, for reports.
    source: str
    #: None unless the extension itself talks to the driver.
    vendor: Vendor | None = None
    #: Whether the current device is torch's, and Dynamo can guard on it.
    has_guarded_current_device = False

    @abstractmethod
    def device_count(self) -> int:
        """At least one; otherwise it raises NoDevicesError."""

    @abstractmethod
    def can_access(self, device: int, peer: int) -> bool: ...

    @abstractmethod
    def current_device(self) -> int: ...

    @abstractmethod
    def identity(self, device: int) -> "Identity": ...

    @abstractmethod
    def has_atomics(self, device: int, peer: int) -> bool | None:
        """Asked only of pairs with access. None if unknown."""

    @functools.cached_property
    def remembered_claim(self) -> Callable[[int, int], bool]:
        """As `can_access`, for callers that ask again and again, even in a forked child."""
        return functools.cache(self.can_access)

    def visibility(self) -> str:
        return visibility(self.device_type)

    def key(self, device: int) -> str | None:
        return self.identity(device).key

    def enable(self, device: int, peer: int) -> None:
        raise PeerError(f"{self.source} has no way to enable peer access")

    def disable(self, device: int, peer: int) -> None:
        raise PeerError(f"{self.source} has no way to disable peer access")
