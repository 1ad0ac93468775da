"""Chooses the back end of a device type: a registered one, then ours, then torch's own."""

import itertools
import os
from typing import Any

import torch

from .. import _C
from .._errors import MISSING_LIBRARY, DriverError, InvalidDeviceError, NoDevicesError, PeerError
from .._fork import unforkable
from . import plugins
from .adapter import REQUIRED_METHODS, Adapter, TorchFallback, vendor_errors
from .base import Backend
from .cuda import CudaBackend
from .native import NATIVE_TYPES, NativeBackend
from .xpu import XpuBackend

_registered: dict[str, Backend] = {}
_opened: dict[str, Backend] = {}
_changes = itertools.count(1)

#: Compiled code guards on this. It is a string because Dynamo may treat an int as dynamic.
generation = "0"


def invalidate_compiled() -> None:
    global generation
    generation = str(next(_changes))


def register_backend(device_type: str, backend: object) -> None:
    """Makes ``backend`` answer for a device type, and drops that type's cached answers.

    Args:
        device_type: a name such as ``"npu"``. It may be ``"cuda"`` or ``"xpu"``.
        backend: an object or module with ``device_count()`` and
            ``can_device_access_peer(device, peer_device)``, which are given valid indices.
            docs/backends.md lists the optional methods.
    """
    if not isinstance(device_type, str):
        raise TypeError(f"device_type must be a string such as 'npu', not {device_type!r:.120}")
    if not device_type.isidentifier():
        raise InvalidDeviceError(f"{device_type!r} is not a device type: write a name, like 'npu'")
    _refuse_host(device_type)
    _registered[device_type] = _adapt(device_type, backend)
    _C.forget(device_type)
    invalidate_compiled()


def _adapt(device_type: str, backend: Any) -> Backend:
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
    if device_type in _registered and not _torch_is_forced():
        return _registered[device_type]
    return _opened.get(device_type) or _opened.setdefault(device_type, _open(device_type))


def _is_ours(device_type: str) -> bool:
    """Whether the extension's own back end has the first turn."""
    replaced = _torch_is_forced() or device_type in (*_registered, *plugins.announced())
    is_rocm = device_type == "cuda" and bool(torch.version.hip)
    return device_type in NATIVE_TYPES and not replaced and not is_rocm


def _open(device_type: str) -> Backend:
    _refuse_host(device_type)
    if _is_ours(device_type):
        try:
            return CudaBackend() if device_type == "cuda" else XpuBackend()
        except DriverError as error:
            if error.name != MISSING_LIBRARY:
                raise
            return TorchFallback(device_type, error)
    entry = None if _torch_is_forced() else plugins.announced().get(device_type)
    if entry is None:
        return TorchFallback(device_type)
    with unforkable("an import"), vendor_errors(f"loading the back end {entry.value}"):
        target = entry.load()
        return _adapt(device_type, target() if isinstance(target, type) else target)


def _accelerator() -> str | None:
    device = torch.accelerator.current_accelerator()
    return None if device is None else device.type


def _candidates() -> list[str]:
    return list(dict.fromkeys([*_registered, *plugins.announced(), *NATIVE_TYPES]))


def default_type() -> str:
    """The type of a bare index."""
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
        backend = _opened.get(name)
        if isinstance(backend, NativeBackend) and backend.process == os.getpid():
            return True
        if name in NATIVE_TYPES and getattr(torch, name).is_initialized():
            return True
    return False


def types_for_helper(device_type: str | None) -> list[str]:
    """The types that a process without torch should try in turn, to list what we would."""
    names = _types_meant(device_type)
    for name in names:
        _refuse_host(name)
        if not _is_ours(name):
            raise PeerError(
                f"fork_safe=True needs torch_peer's own cuda or xpu back end, and here {name} "
                "is answered by torch or by a registered back end"
            )
    selector = os.environ.get("ONEAPI_DEVICE_SELECTOR", "*:*").lower()
    selects_all = selector in ("", "*:*", "*:gpu", "level_zero:*", "level_zero:gpu")
    if "xpu" in names and torch.xpu._is_compiled() and not selects_all:
        raise PeerError(
            f"fork_safe=True cannot apply ONEAPI_DEVICE_SELECTOR={selector!r}, which only torch "
            "reads: select devices with ZE_AFFINITY_MASK instead"
        )
    return names
