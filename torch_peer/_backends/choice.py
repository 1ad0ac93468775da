"""Chooses the back end of a device type: a registered one, then ours, then torch's own."""

import os
from collections.abc import Callable
from typing import Any

import torch

from _torch_peer.drivers import plugins, vendors
from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.choice import candidates, first_with_devices
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import InvalidDeviceError, NoDevicesError, PeerError, UnservedError
from _torch_peer.support import log, settings
from _torch_peer.support.fork import unforkable
from torch_peer._backends.adapter import REQUIRED_METHODS, Adapter, TorchFallback, vendor_errors
from torch_peer._backends.cuda import CudaBackend
from torch_peer._backends.registry import opened, registered
from torch_peer._backends.xpu import XpuBackend
from torch_peer._torch_private import is_built_for

# The device types whose state in torch a native back end must follow.
_JOINED_TO_TORCH: dict[str, Callable[[Vendor], NativeBackend]] = {
    "cuda": CudaBackend,
    "xpu": XpuBackend,
}


def adapt(device_type: str, backend: Any) -> Backend:
    _refuse_host(device_type)
    missing = [name for name in REQUIRED_METHODS if not callable(getattr(backend, name, None))]
    if missing:
        raise TypeError(f"a back end needs {' and '.join(missing)}, which {backend!r:.120} lacks")
    return Adapter(device_type, backend, f"the registered {device_type} back end")


def _refuse_host(device_type: str) -> None:
    if device_type in ("cpu", "meta"):
        raise InvalidDeviceError(
            f"a {device_type} device has no peers: pass an accelerator, such as 'cuda:0' or 'xpu:0'"
        )


def backend_for(device_type: str) -> Backend:
    if device_type in registered and not settings.torch_is_forced():
        return registered[device_type]
    return opened.get(device_type) or opened.setdefault(device_type, _open(device_type))


def _own_vendors(device_type: str) -> list[Vendor]:
    """Those of the extension's vendors that have the first turn."""
    return [] if device_type in registered else candidates(device_type, vars(torch.version))


def _open_native(device_type: str, own_vendors: list[Vendor]) -> Backend:
    try:
        return first_with_devices(own_vendors, _JOINED_TO_TORCH.get(device_type, NativeBackend))
    except UnservedError as error:
        log.debug("Leaving %s to torch: %s", device_type, error)
        if not hasattr(torch, device_type):
            raise
        return TorchFallback(device_type, str(error))


def _open(device_type: str) -> Backend:
    _refuse_host(device_type)
    if own_vendors := _own_vendors(device_type):
        return _open_native(device_type, own_vendors)
    entry = None if settings.torch_is_forced() else plugins.announced().get(device_type)
    if entry is None:
        return TorchFallback(device_type)
    with unforkable("an import"), vendor_errors(f"loading the back end {entry.value}"):
        target = entry.load()
        return adapt(device_type, target() if isinstance(target, type) else target)


def _accelerator() -> str | None:
    device = torch.accelerator.current_accelerator()
    return None if device is None else device.type


def _candidates() -> list[str]:
    native = [vendor.device_type for vendor in vendors.ALL]
    return list(dict.fromkeys([*registered, *plugins.announced(), *native]))


def default_type() -> str:
    return _accelerator() or first_type_with_devices()


def first_type_with_devices() -> str:
    causes = []
    accelerator = _accelerator()
    for device_type in dict.fromkeys(
        [accelerator, *_candidates()] if accelerator else _candidates()
    ):
        try:
            backend_for(device_type).device_count()
            return device_type
        except NoDevicesError as error:
            causes.append(str(error))
    raise NoDevicesError("no accelerator was found: " + "; ".join(causes))


def _types_meant(device_type: str | None) -> list[str]:
    name = device_type or _accelerator()
    return [name] if name else _candidates()


def is_started(device_type: str | None) -> bool:
    """Whether this very process has started the driver, as opposed to its parent or nobody."""
    for name in _types_meant(device_type):
        backend = opened.get(name)
        if isinstance(backend, NativeBackend) and backend.process == os.getpid():
            return True
        if name in _JOINED_TO_TORCH and getattr(torch, name).is_initialized():
            return True
    return False


def vendors_for_helper(device_type: str | None) -> list[Vendor]:
    """Those that a process without torch should try in turn, to list what we would."""
    candidates = []
    for name in _types_meant(device_type):
        _refuse_host(name)
        if not _own_vendors(name):
            raise PeerError(
                f"fork_safe=True needs one of torch_peer's own back ends, and here {name} is "
                "answered by torch or by a registered back end"
            )
        candidates += _own_vendors(name)
    for vendor in candidates:
        selection = vendor.selection_by_torch()
        if selection and is_built_for(vendor.device_type):
            raise PeerError(f"fork_safe=True cannot apply {selection}")
    return candidates
