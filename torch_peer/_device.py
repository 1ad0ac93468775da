"""Turns device arguments into a back end and indices."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, SupportsIndex, TypeAlias

import torch

from _torch_peer.errors import InvalidDeviceError
from _torch_peer.support.arguments import parse_device
from _torch_peer.support.deadline import Background, Deadline
from torch_peer._backends import registry

if TYPE_CHECKING:
    from _torch_peer.drivers.backend import Backend

DeviceLike: TypeAlias = (
    SupportsIndex | str | torch.device | torch.cuda.device | torch.xpu.device | None
)
DeviceType: TypeAlias = str | torch.device | None


def parse_type(device_type: object) -> str | None:
    if device_type is not None and not isinstance(device_type, (str, torch.device)):
        raise TypeError(f"device_type must be a string such as 'cuda', not {device_type!r:.120}")
    name, index = parse_device(device_type)
    if index is not None:
        raise InvalidDeviceError(f"device_type takes no index: pass {name!r}, not {device_type!r}")
    return name


def as_tuple(devices: Iterable[DeviceLike] | None) -> tuple[DeviceLike, ...] | None:
    if devices is None:
        return None
    if isinstance(devices, (str, bytes)) or not isinstance(devices, Iterable):
        raise TypeError(f"devices must be a list of devices or None, not {devices!r:.120}")
    return tuple(devices)


def _common_type(devices: Sequence[object], device_type: object) -> str:
    named = {parse_device(device)[0] for device in devices} | {parse_type(device_type)}
    types = sorted(name for name in named if name is not None)
    if len(types) > 1:
        given = ", ".join(repr(device) for device in devices)
        raise InvalidDeviceError(
            f"peer access exists only within one device type, and {given} mixes "
            + " and ".join(types)
        )
    return types[0] if types else registry.default_type()


def _means_current(device_type: str, index: int | None) -> bool:
    return index is None or (index == -1 and device_type == "xpu")


def current_device_type(devices: Sequence[object], device_type: object) -> str | None:
    """The device type, if any of these arguments stands for its current device."""
    name = _common_type(devices, device_type)
    return (
        name if any(_means_current(name, parse_device(device)[1]) for device in devices) else None
    )


def backend_of(devices: Sequence[object], device_type: object = None) -> "Backend":
    return registry.backend_for(_common_type(devices, device_type))


def resolve(devices: Sequence[object], device_type: object = None) -> tuple["Backend", list[int]]:
    """The back end that the devices share, and a valid index for each."""
    backend = backend_of(devices, device_type)
    name, count = backend.device_type, backend.device_count()
    indices = []
    for device in devices:
        index = parse_device(device)[1]
        if index is None or _means_current(name, index):
            index = backend.current_device()
        if not 0 <= index < count:
            given = index if index.bit_length() < 400 else f"of {index.bit_length()} bits"
            raise InvalidDeviceError(
                f"{name} device index {given} is out of range: {count} visible, "
                f"numbered 0 to {count - 1}{backend.visibility()}"
            )
        indices.append(index)
    return backend, indices


def resolve_set(
    devices: Sequence[object] | None, device_type: object = None
) -> tuple["Backend", list[int]]:
    """As `resolve`, for distinct devices. None means all that are visible."""
    backend, indices = resolve(devices or (), device_type)
    if devices is None:
        return backend, list(range(backend.device_count()))
    _check_distinct(backend, indices, devices)
    return backend, indices


def _check_distinct(backend: "Backend", indices: list[int], given: Sequence[object] | None) -> None:
    for position, index in enumerate(indices):
        if index in indices[:position]:
            raise InvalidDeviceError(
                f"{backend.device_type}:{index} is listed more than once in {list(given or ())!r}"
            )


def resolve_within(
    deadline: Deadline, devices: Sequence[object] | None, device_type: object = None
) -> tuple["Backend", list[int]]:
    """As `resolve`, by a deadline. None means all that are visible."""

    def on_this_thread() -> tuple["Backend", list[int]]:
        return resolve_set(None, device_type) if devices is None else resolve(devices, device_type)

    backend, indices = Background(on_this_thread).result(deadline, "the GPU driver did not start")
    # The current device is the calling thread's. The driver has just shown that it answers.
    is_current = current_device_type(devices or (), backend.device_type)
    return on_this_thread() if is_current else (backend, indices)


def resolve_set_within(
    deadline: Deadline, devices: Sequence[object] | None, device_type: object = None
) -> tuple["Backend", list[int]]:
    """As `resolve_set`, by a deadline."""
    backend, indices = resolve_within(deadline, devices, device_type)
    _check_distinct(backend, indices, devices)
    return backend, indices
