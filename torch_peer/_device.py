"""Turns device arguments into a back end and indices."""

import operator
from collections.abc import Iterable, Sequence
from typing import SupportsIndex, TypeAlias

import torch

from ._backends import registry
from ._backends.base import Backend, visibility
from ._errors import InvalidDeviceError

Device: TypeAlias = SupportsIndex | str | torch.device | torch.cuda.device | torch.xpu.device | None
DeviceType: TypeAlias = str | torch.device | None


def parse(device: object) -> tuple[str | None, int | None]:
    """The type and index that an argument names. Either may be left open."""
    if device is None:
        return None, None
    if isinstance(device, torch.device):
        return device.type, device.index
    if isinstance(device, str):
        # Not through torch.device, which wraps "cuda:256" round to cuda:0.
        device_type, colon, index = device.partition(":")
        well_formed = index.isascii() and index.isdigit() and (index == "0" or index[0] != "0")
        if not device_type.isidentifier() or (colon and not (well_formed and len(index) < 100)):
            raise InvalidDeviceError(
                f"{device[:120]!r} is not a device: write a type and an index, as in 'cuda:0'"
            )
        return device_type, int(index) if colon else None
    if isinstance(device, torch.cuda.device):
        return "cuda", device.idx
    if isinstance(device, torch.xpu.device):
        return "xpu", device.idx
    if not isinstance(device, bool) and not str(getattr(device, "dtype", "")).endswith("bool"):
        try:
            return None, operator.index(device)  # type: ignore[arg-type]
        except TypeError:
            pass
    raise TypeError(
        "a device must be an int, a string such as 'cuda:0', a torch.device or None, "
        f"not {type(device).__name__} {device!r:.120}"
    )


def parse_type(device_type: object) -> str | None:
    if device_type is not None and not isinstance(device_type, (str, torch.device)):
        raise TypeError(f"device_type must be a string such as 'cuda', not {device_type!r:.120}")
    name, index = parse(device_type)
    if index is not None:
        raise InvalidDeviceError(f"device_type takes no index: pass {name!r}, not {device_type!r}")
    return name


def as_tuple(devices: Iterable[Device] | None) -> tuple[Device, ...] | None:
    if devices is None:
        return None
    if isinstance(devices, (str, bytes)) or not isinstance(devices, Iterable):
        raise TypeError(f"devices must be a list of devices or None, not {devices!r:.120}")
    return tuple(devices)


def _common_type(devices: Sequence[object], device_type: object) -> str:
    named = {parse(device)[0] for device in devices} | {parse_type(device_type)}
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
    return name if any(_means_current(name, parse(device)[1]) for device in devices) else None


def backend_of(devices: Sequence[object], device_type: object = None) -> Backend:
    return registry.backend_for(_common_type(devices, device_type))


def resolve(devices: Sequence[object], device_type: object = None) -> tuple[Backend, list[int]]:
    """The back end that the devices share, and a valid index for each."""
    backend = backend_of(devices, device_type)
    name, count = backend.device_type, backend.device_count()
    indices = []
    for device in devices:
        index = parse(device)[1]
        if index is None or _means_current(name, index):
            index = backend.current_device()
        if not 0 <= index < count:
            given = index if index.bit_length() < 400 else f"of {index.bit_length()} bits"
            raise InvalidDeviceError(
                f"{name} device index {given} is out of range: {count} visible, "
                f"numbered 0 to {count - 1}{visibility(name)}"
            )
        indices.append(index)
    return backend, indices


def resolve_set(
    devices: Sequence[object] | None, device_type: object = None
) -> tuple[Backend, list[int]]:
    """As `resolve`, for distinct devices. None means all that are visible."""
    backend, indices = resolve(devices or (), device_type)
    if devices is None:
        return backend, list(range(backend.device_count()))
    for position, index in enumerate(indices):
        if index in indices[:position]:
            raise InvalidDeviceError(
                f"{backend.device_type}:{index} is listed more than once in {list(devices)!r}"
            )
    return backend, indices


def index_among(device: object, device_type: str | None, indices: Sequence[int]) -> int:
    """The index that an argument names in a finished result, which has no current device."""
    name, index = parse(device)
    if name not in (None, device_type) or index is None or index not in indices:
        raise InvalidDeviceError(
            f"{device!r:.120} is not one of this result's devices: {device_type} {list(indices)}"
        )
    return index
