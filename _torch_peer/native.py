"""The back end over one of the extension's vendors."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

from . import _C, log, sysfs
from .backend import Backend, no_devices
from .errors import DriverError, ErrorKind, NoDevicesError
from .vendor import Identity, Vendor, if_offered, normal_pci_address


def missing_library(vendor: Vendor) -> DriverError | None:
    """Why the vendor's library cannot be loaded, if it cannot. This does not start the driver."""
    try:
        log.debug("Bound %s for %s", _C.library_path(vendor.name), vendor.name)
    except DriverError as error:
        if error.kind == ErrorKind.ABSENT:
            log.debug("No library for %s: %s", vendor.name, error)
            return error
    return None


def all_handles(vendor: Vendor) -> range:
    """Starts the driver, and lists its devices by their numbers in the extension."""
    try:
        count = _C.device_count(vendor.name)
    except DriverError as error:
        if error.kind == ErrorKind.ABSENT:
            raise no_devices(vendor.device_type, error) from None
        raise
    if count == 0:
        raise no_devices(vendor.device_type, "the driver lists none")
    return range(count)


def handles_by_key(vendor: Vendor) -> dict[str | None, int]:
    return {vendor.key(handle): handle for handle in all_handles(vendor)}


class NativeBackend(Backend):
    vendor: Vendor

    def __init__(self, vendor: Vendor, handles: Sequence[int] | None = None) -> None:
        """`handles` gives the extension's number for each index; by default, torch's order."""
        self.vendor = vendor
        self.device_type = vendor.device_type
        self.source = f"torch_peer's {vendor.name} back end"
        self.process = os.getpid()
        #: As the driver read them, whatever they become.
        self.masks = {name: os.environ.get(name) for name in vendor.masks}
        self.handles = vendor.torch_order(all_handles(vendor)) if handles is None else handles
        log.debug("The %s driver gives %d devices", vendor.name, len(self.handles))
        # Neither changes while the driver runs, and known faults are found by them.
        self._keys: dict[int, str | None] = {}
        self._driver: str | None = None

    def device_count(self) -> int:
        return len(self.handles)

    def can_access(self, device: int, peer: int) -> bool:
        return _C.can_access(self.vendor.name, self.handles[device], self.handles[peer])

    def has_atomics(self, device: int, peer: int) -> bool | None:
        pair = self.handles[device], self.handles[peer]
        return if_offered(lambda: self.vendor.has_atomics(*pair))

    def current_device(self) -> int:
        return _C.current_device(self.vendor.name)

    def key(self, device: int) -> str | None:
        if device not in self._keys:
            self._keys[device] = self.vendor.key(self.handles[device])
        return self._keys[device]

    def pci_address(self, device: int) -> str | None:
        address = if_offered(lambda: _C.pci_address(self.vendor.name, self.handles[device]))
        return normal_pci_address(address) if address else None

    def identity(self, device: int) -> Identity:
        handle = self.handles[device]
        name = if_offered(lambda: _C.name(self.vendor.name, handle))
        return Identity(self.key(device), name, self.vendor.uuid(handle), self.pci_address(device))

    def driver(self) -> str:
        """Text that changes whenever the installed driver does."""
        if self._driver is None:
            self._driver = if_offered(lambda: _C.driver_identity(self.vendor.name)) or "unknown"
        return self._driver

    def driver_version(self) -> str:
        """For people: the kernel driver's, where it gives one, and the library's."""
        modules = {name: sysfs.module_version(name) for name in self.vendor.kernel_modules}
        versions = [f"{name} {version}" for name, version in modules.items() if version]
        with suppress(DriverError, ValueError):
            versions.append(self.vendor.driver_version(self.driver()))
        return ", ".join(versions) or "unknown"


def first_with_devices(vendors: Iterable[Vendor]) -> NativeBackend:
    causes = []
    for vendor in vendors:
        try:
            problem = missing_library(vendor)
            if problem:
                raise no_devices(vendor.device_type, problem)
            return NativeBackend(vendor)
        except NoDevicesError as error:
            causes.append(str(error))
    raise NoDevicesError("no accelerator was found: " + "; ".join(causes))
