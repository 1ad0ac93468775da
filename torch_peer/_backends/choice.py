"""Chooses the back end of a device type: a registered one, then ours, then torch's own."""

import os
from collections.abc import Callable
from typing import Any

import torch

from _torch_peer import log, plugins, vendors
from _torch_peer.backend import Backend, no_devices
from _torch_peer.errors import InvalidDeviceError, NoDevicesError, PeerError
from _torch_peer.fork import unforkable
from _torch_peer.native import NativeBackend, missing_library
from _torch_peer.vendor import Vendor

from .._torch_private import is_built_for
from .adapter import REQUIRED_METHODS, Adapter, TorchFallback, vendor_errors
from .cuda import CudaBackend
from .registry import opened, registered
from .xpu import UnmatchedError, XpuBackend

# The device types whose state in torch a native back end must follow.
_JOINED_TO_TORCH: dict[str, Callable[[Vendor], Backend]] = {"cuda": CudaBackend, "xpu": XpuBackend}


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


def _torch_is_forced() -> bool:
    choice = os.environ.get("TORCH_PEER_BACKEND", "")
    if choice not in ("", "torch"):
        raise PeerError(f"TORCH_PEER_BACKEND must be 'torch' or unset, not {choice!r}")
    return choice == "torch"


def backend_for(device_type: str) -> Backend:
    if device_type in registered and not _torch_is_forced():
        return registered[device_type]
    return opened.get(device_type) or opened.setdefault(device_type, _open(device_type))


def _own_vendors(device_type: str) -> list[Vendor]:
    """Those of the extension's vendors that have the first turn."""
    if _torch_is_forced() or device_type in (*registered, *plugins.announced()):
        return []
    return [vendor for vendor in vendors.of_type(device_type) if vendor.serves(vars(torch.version))]


def _open_native(device_type: str, candidates: list[Vendor]) -> Backend:
    """The first vendor that has devices. Torch answers if none of them has a library here."""
    without_devices: list[NoDevicesError] = []
    why_not: list[PeerError] = []
    for vendor in candidates:
        try:
            if problem := missing_library(vendor):
                why_not.append(problem)
            else:
                return _JOINED_TO_TORCH.get(device_type, NativeBackend)(vendor)
        except NoDevicesError as error:
            without_devices.append(error)
        except UnmatchedError as error:
            why_not.append(error)
    if without_devices:
        raise NoDevicesError("; ".join(map(str, without_devices)))
    log.debug("Leaving %s to torch: %s", device_type, why_not[0])
    if not hasattr(torch, device_type):
        raise no_devices(device_type, why_not[0])
    return TorchFallback(device_type, why_not[0])


def _open(device_type: str) -> Backend:
    _refuse_host(device_type)
    if candidates := _own_vendors(device_type):
        return _open_native(device_type, candidates)
    entry = None if _torch_is_forced() else plugins.announced().get(device_type)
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
