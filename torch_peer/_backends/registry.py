"""The back end of each device type. What chooses them is loaded at the first query."""

import os
import threading

from _torch_peer import _C
from _torch_peer.drivers.backend import Backend
from _torch_peer.errors import InvalidDeviceError
from _torch_peer.evidence import notices
from _torch_peer.support.fork import unforkable

#: Those that users have given to `register_backend`.
registered: dict[str, Backend] = {}
#: Those that we have chosen, for the other types.
opened: dict[str, Backend] = {}
_registrations = 0
_forks = 0

#: Compiled code guards on this. It changes with the back ends, the vetoes and the process.
generation = ""

# `calling_torch.now` tells patch_torch's functions to step aside, so the fallback never recurses.
calling_torch = threading.local()


def register_backend(device_type: str, backend: object) -> None:
    """Makes ``backend`` answer for a device type, and drops that type's cached answers.

    Args:
        device_type: a name such as ``"npu"``. It may be ``"cuda"`` or ``"xpu"``.
        backend: an object or module with ``device_count()`` and
            ``can_device_access_peer(device, peer_device)``, which are given valid indices.
            docs/backends.md lists the optional methods. None removes the one that is registered.

    Raises:
        TypeError: if ``backend`` lacks a required method.
        InvalidDeviceError: if ``device_type`` is no name, or is ``"cpu"`` or ``"meta"``.

    Example::

        >>> class Ring:
        ...     def device_count(self):
        ...         return 4
        ...     def can_device_access_peer(self, device, peer_device):
        ...         return peer_device == (device + 1) % 4
        >>> torch_peer.register_backend("npu", Ring())
        >>> torch_peer.can_device_access_peer("npu:3", "npu:0")
        True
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
    generation = f"{_registrations} {notices.fingerprint()} {_forks}"


def _forget_in_child() -> None:
    """The thread that watches for faults stays in the parent, so a child must look for itself."""
    global _forks
    if opened:
        _forks += 1
        _forget(list(opened))


notices.listeners.append(lambda: _forget(list(opened)))
os.register_at_fork(after_in_child=_forget_in_child)


def backend_for(device_type: str) -> Backend:
    """Returns the back end of a device type, which the first call chooses and starts."""
    with unforkable("an import"):
        from torch_peer._backends import choice
    return choice.backend_for(device_type)


def default_type() -> str:
    """Returns the type of a bare index."""
    with unforkable("an import"):
        from torch_peer._backends import choice
    return choice.default_type()
