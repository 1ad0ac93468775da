"""Lets a user's object answer for a device type."""

from _torch_peer.errors import InvalidDeviceError
from torch_peer._backends import register
from torch_peer._backends.adapter import Registered
from torch_peer._backends.choice import refuse_host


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
    if not isinstance(device_type, str):
        raise TypeError(f"device_type must be a string such as 'npu', not {device_type!r:.120}")
    if not device_type.isidentifier():
        raise InvalidDeviceError(f"{device_type!r} is not a device type: write a name, like 'npu'")
    if backend is None:
        register(device_type, None)
        return
    refuse_host(device_type)
    register(device_type, Registered(device_type, backend))
