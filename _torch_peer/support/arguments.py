"""Reads and checks the arguments that name devices and timeouts. Nothing here asks a driver."""

import operator
from collections.abc import Sequence
from typing import Any

from _torch_peer.errors import InvalidDeviceError, PeerError

#: The indices of the accessor and the owner.
Pair = tuple[int, int]
#: The same by their keys, which mean the same GPUs in every process of a host.
KeyPair = tuple[str, str]


def check_timeout(timeout: float, name: str = "timeout") -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, (int, float)):
        raise TypeError(f"{name} must be a number of seconds, not {timeout!r}")
    if not 0 < timeout <= 1e6:
        raise PeerError(f"{name} must be above 0 and at most 1e6 seconds, not {timeout!r}")
    return float(timeout)


def parse_device(device: Any) -> tuple[str | None, int | None]:
    """The type and index that an argument names. Either may be left open."""
    if device is None:
        return None, None
    if isinstance(device, str):
        return _parse_text(device)
    # By name, as torch must not be imported here: torch.device, and each torch.<type>.device.
    for base in type(device).__mro__:
        package, _, device_type = base.__module__.partition(".")
        if (package, base.__name__) == ("torch", "device"):
            return (device_type, device.idx) if device_type else (device.type, device.index)
    if not isinstance(device, bool) and not str(getattr(device, "dtype", "")).endswith("bool"):
        try:
            return None, operator.index(device)
        except TypeError:
            pass
    raise TypeError(
        "a device must be an int, a string such as 'cuda:0', a torch.device or None, "
        f"not {type(device).__name__} {device!r:.120}"
    )


def _parse_text(device: str) -> tuple[str, int | None]:
    # Not through torch.device, which wraps index 256 round to 0.
    device_type, colon, index = device.partition(":")
    well_formed = index.isascii() and index.isdigit() and (index == "0" or index[0] != "0")
    if not device_type.isidentifier() or (colon and not (well_formed and len(index) < 100)):
        raise InvalidDeviceError(
            f"{device[:120]!r} is not a device: write a type and an index, as in 'cuda:0'"
        )
    return device_type, int(index) if colon else None


def index_among(device: object, device_type: str | None, indices: Sequence[int]) -> int:
    """The index that an argument names in a finished result, which has no current device."""
    name, index = parse_device(device)
    if name not in (None, device_type) or index is None or index not in indices:
        raise InvalidDeviceError(
            f"{device!r:.120} is not one of this result's devices: {device_type} {list(indices)}"
        )
    return index


def pair_among(pair: object, device_type: str | None, indices: Sequence[int], result: str) -> Pair:
    """As `index_among`, for the subscript of a result that has a value for each ordered pair."""
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise TypeError(f"index a {result} by two devices, as in [0, 1], not {pair!r:.120}")
    a, b = (index_among(device, device_type, indices) for device in pair)
    if a == b:
        raise InvalidDeviceError(f"a device is not tested against itself, as [{a}, {b}] asks")
    return a, b
