"""The back end of each device type. What chooses them is loaded at the first query."""

import threading
from typing import TYPE_CHECKING

from _torch_peer import _C
from _torch_peer.errors import InvalidDeviceError
from _torch_peer.evidence import notices
from _torch_peer.support.fork import unforkable

if TYPE_CHECKING:
    from _torch_peer.drivers.backend import Backend

registered: dict[str, "Backend"] = {}
opened: dict[str, "Backend"] = {}
_registrations = 0

#: Compiled code guards on this. It changes with the back ends, and with the vetoes.
generation = "0 "

# `calling_torch.now` tells patch_torch's functions to step aside, so the fallback never recurses.
calling_torch = threading.local()


def register_backend(device_type: str, backend: object) -> None:
    """Makes ``backend`` answer for a device type, and drops that type's cached answers.

    Args:
        device_type: a name such as ``"npu"``. It may be ``"cuda"`` or ``"xpu"``.
        backend: an object or module with ``device_count()`` and
            ``can_device_access_peer(device, peer_device)``, which are given valid indices.
            docs/backends.md lists the optional methods. None removes the one that is registered.
    """
    global _registrations
    if not isinstance(device_type, str):
        raise TypeError(f"device_type must be a string such as 'npu', not {device_type!r:.120}")
    if not device_type.isidentifier():
        raise InvalidDeviceError(f"{device_type!r} is not a device type: write a name, like 'npu'")
    if backend is None:
        registered.pop(device_type, None)
    else:
        with unforkable("an import"):
            from torch_peer._backends.choice import adapt
        registered[device_type] = adapt(device_type, backend)
    _registrations += 1
    _forget([device_type])


def _forget(device_types: list[str]) -> None:
    global generation
    for device_type in device_types:
        _C.forget(device_type)
    generation = f"{_registrations} {notices.fingerprint()}"


notices.listeners.append(lambda: _forget(list(opened)))


def backend_for(device_type: str) -> "Backend":
    with unforkable("an import"):
        from torch_peer._backends import choice
    return choice.backend_for(device_type)


def default_type() -> str:
    """The type of a bare index."""
    with unforkable("an import"):
        from torch_peer._backends import choice
    return choice.default_type()
