"""Who answers for each device type: a registered back end, one of ours, or torch.

registry       the back ends in use
choice         chooses one at the first query, when it and those below are loaded
cuda, xpu      ours, joined to torch's state by through_torch; cuda_switch enables pairs
adapter        a user's object, or torch's own module
"""

from _torch_peer.drivers.backend import Backend
from _torch_peer.errors import InvalidDeviceError
from _torch_peer.support.fork import unforkable
from torch_peer._backends import registry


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
        registry.register(device_type, None)
        return
    with unforkable("an import"):
        from torch_peer._backends import choice
    registry.register(device_type, choice.adapt(device_type, backend))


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
