"""Prove: do the bytes arrive? The work is in `_verify`, loaded on first use."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ._backends.base import Backend
from ._compile import untraced
from ._device import Device, as_tuple, resolve_set
from ._errors import check_timeout
from ._fork import unforkable

if TYPE_CHECKING:
    from ._verify.model import Verification


@untraced
def verify_peer_access(
    devices: Iterable[Device] | None = None, *, timeout: float = 30.0, refresh: bool = False
) -> Verification:
    """Moves real bytes over each ordered pair that the driver claims, and checks what arrived.

    The transfers run in helper processes, so this one gets no context and cannot hang on them.
    Results are cached until the next boot or driver change.

    Args:
        devices: distinct devices; by default, all that are visible.
        timeout: seconds until the call returns, whatever the GPUs do.
        refresh: ignore cached results.

    Example::

        >>> result = torch_peer.verify_peer_access([0, 1])
        >>> result.ok, result[0, 1].status
        (True, 'verified')

    .. note:: Like the plain query, it starts the driver in this process.
    """
    timeout = check_timeout(timeout)
    with unforkable("an import"):
        from ._verify.model import Verification
        from ._verify.run import Limits, verify_devices
    limits = Limits.starting_now(timeout, refresh)
    listed = as_tuple(devices)
    if listed == ():
        return Verification(None, (), {})
    return verify_devices(listed, None, limits)


def is_vetoed(device_type: str, device: int, peer: int) -> bool:
    """Whether the transfer test speaks against this pair. It runs once, for all visible devices."""
    with unforkable("an import"):
        from ._verify.model import vetoes
    return device != peer and vetoes(verified_once(device_type)[device, peer])


_verified: dict[Backend, Verification] = {}


def verified_once(device_type: str) -> Verification:
    """For callers that ask pair by pair: the disk cache alone would repeat every timeout."""
    backend, indices = resolve_set(None, device_type)
    if backend not in _verified:
        devices = [f"{device_type}:{index}" for index in indices]
        _verified.setdefault(backend, verify_peer_access(devices))
    return _verified[backend]
