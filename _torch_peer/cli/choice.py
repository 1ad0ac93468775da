"""Chooses whose devices to show, and loads torch only where its answer could differ."""

import importlib
import importlib.util
import os
from types import ModuleType

from _torch_peer.drivers import plugins, vendors
from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.choice import any_accelerator, in_turn, is_built_for
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import NoDevicesError
from _torch_peer.support import log, settings


def torch_version() -> dict[str, object] | None:
    """The names in torch.version, without importing torch. None if it is not installed."""
    found = importlib.util.find_spec("torch")
    if found is None or found.origin is None:
        return None
    names: dict[str, object] = {}
    try:
        with open(os.path.join(os.path.dirname(found.origin), "version.py")) as file:
            exec(file.read(), names)
    except OSError as error:
        log.debug("Cannot tell which build of torch is installed: %s", error)
    return names


def torch_side(why: str) -> ModuleType:
    """The one place where this package calls up into torch_peer."""
    log.debug("Loading torch, as %s", why)
    return importlib.import_module("torch_peer._cli")


def open_without_torch() -> NativeBackend:
    """That of the first vendor with devices, starting with the one that torch is built for."""
    return any_accelerator(in_turn(torch_version() or {}))


def open_backend() -> Backend:
    """That of torch's accelerator, or else of the first type that has devices."""
    version = torch_version()
    if version is None:
        return any_accelerator(vendors.ALL)
    why = _why_torch_decides(version)
    if why is None:
        try:
            backend = open_without_torch()
            why = is_built_for(version, backend.vendor) and backend.vendor.selection_by_torch()
            if not why:
                return backend
        except NoDevicesError:
            why = "it may know of other devices"
    opened: Backend = torch_side(str(why)).open_backend()
    return opened


def _why_torch_decides(version: dict[str, object]) -> object:
    if os.environ.get(settings.BACKEND):
        return f"{settings.BACKEND} is set"
    for device_type in {vendor.device_type for vendor in vendors.ALL}:
        if not any(vendor.serves(version) for vendor in vendors.of_type(device_type)):
            return f"it is built for {device_type} devices that only it can ask"
    return "a package announces a back end" if plugins.announced() else None
