"""What a helper process does to GPUs for a probe. A slot is one buffer on one GPU."""

import functools
import random
import time
from collections.abc import Sequence
from typing import NamedTuple

from _torch_peer import _C
from _torch_peer.drivers import vendors
from _torch_peer.drivers.native import handles_by_key
from _torch_peer.errors import DriverError, ErrorKind, HiddenGpuError, PeerError, WrongBytesError

#: How many different patterns one seed gives.
PATTERNS = 1 << 17

# Patterns hold neither 0x00 nor 0xff, so they and their inverses have no zero byte.
_NON_ZERO = bytes([0x5A, *range(1, 255), 0xA5])
_INVERTED = bytes(reversed(range(256)))
_TRIAL_BYTES = 4096


#: A seed, a start and a size: a window on the seed's random bytes, far cheaper than new ones.
Pattern = tuple[int, int, int]


def bytes_of(pattern: Pattern, inverted: bool = False) -> bytes:
    seed, start, size = pattern
    return _stream(seed, size, inverted)[start : start + size]


@functools.lru_cache(maxsize=4)
def _stream(seed: int, size: int, inverted: bool) -> bytes:
    if inverted:
        return _stream(seed, size, False).translate(_INVERTED)
    return random.Random(seed).randbytes(PATTERNS + size).translate(_NON_ZERO)


class Buffer(NamedTuple):
    vendor: str
    handle: int
    address: int
    size: int


_buffers: dict[int, Buffer] = {}
_kernels: dict[int, int] = {}
#: The peer's buffer that each slot has mapped.
_mapped: dict[int, int] = {}


def ping() -> None:
    """Shows that the process runs, and has this package."""


def prepare(
    slot: int, vendor_name: str, key: str, sizes: Sequence[int], may_take_exclusive: bool
) -> int:
    """Gives a GPU its context and buffer, unless it has them. It returns the first size to fit."""
    if slot in _buffers:
        return _buffers[slot].size
    vendor = vendors.BY_NAME[vendor_name]
    (handle,) = find(vendor_name, [key])
    vendor.transfers.check_safe_to_test(handle)
    if not may_take_exclusive and _C.is_exclusive(vendor_name, handle):
        raise PeerError("it is in an exclusive compute mode, and a test would lock the job out")
    try:
        _C.hold_context(vendor_name, handle)
        _buffers[slot] = _allocate(vendor_name, handle, sizes)
    except DriverError as error:
        if error.kind != ErrorKind.FULL:
            raise
        raise DriverError(f"{error}: the GPU's memory is full", error.name, error.kind) from None
    return _buffers[slot].size


def _allocate(vendor_name: str, handle: int, sizes: Sequence[int]) -> Buffer:
    try:
        return Buffer(vendor_name, handle, _C.allocate(vendor_name, handle, sizes[0]), sizes[0])
    except DriverError as error:
        if error.kind != ErrorKind.FULL or len(sizes) == 1:
            raise
    return _allocate(vendor_name, handle, sizes[1:])


def buffer(slot: int) -> Buffer:
    return _buffers[slot]


@functools.cache
def _handles(vendor_name: str) -> dict[str | None, int]:
    return handles_by_key(vendors.BY_NAME[vendor_name])


def find(vendor_name: str, keys: Sequence[str]) -> list[int]:
    """Starts the driver, and gives the extension's numbers for these GPUs."""
    handles = _handles(vendor_name)
    if not handles.keys() >= set(keys):
        raise HiddenGpuError("the helper process cannot see it")
    return [handles[key] for key in keys]


def form_multicast_team(vendor_name: str, keys: Sequence[str]) -> None:
    _C.form_multicast_team(vendor_name, find(vendor_name, keys))


def try_engine(slot: int, engine: str) -> float:
    """Moves bytes within the GPU, and returns the seconds that took.

    What fails or is slow even here says nothing about a link.
    """
    vendor, handle, address, _ = _buffers[slot]
    if engine == "kernel":
        _kernels[slot] = _C.load_kernel(vendor, handle)
    sent = random.randbytes(_TRIAL_BYTES).translate(_NON_ZERO)
    _C.upload(vendor, handle, address, (sent + sent.translate(_INVERTED), 0, 2 * len(sent)))
    began = time.monotonic()
    _move(slot, engine, address + _TRIAL_BYTES, address, _TRIAL_BYTES)
    seconds = time.monotonic() - began
    if _C.download(vendor, handle, address + _TRIAL_BYTES, _TRIAL_BYTES) != sent:
        raise PeerError("the bytes arrived wrong even within the GPU")
    return seconds


def fill(slot: int, parts: Sequence[tuple[Pattern, bool]], offset: int = 0) -> None:
    """Fills the buffer with patterns, or with what differs from them in every bit."""
    vendor, handle, address, _ = _buffers[slot]
    for (seed, start, size), inverted in parts:
        _C.upload(vendor, handle, address + offset, (_stream(seed, size, inverted), start, size))
        offset += size


@functools.cache
def fill_once(slot: int, pattern: Pattern, offset: int) -> None:
    fill(slot, [(pattern, False)], offset)


def share(slot: int) -> bytes:
    vendor, handle, address, _ = _buffers[slot]
    return _C.share(vendor, handle, address)


def map_peer(slot: int, shared: bytes) -> None:
    vendor, handle, _, size = _buffers[slot]
    _mapped[slot] = _C.map(vendor, handle, shared, size)


def offer_to_fabric(slot: int, pattern: Pattern) -> bytes:
    """Returns the handle of new memory, as large as the buffer, that starts with the pattern."""
    vendor, handle, _, size = _buffers[slot]
    return _C.export_to_fabric(vendor, handle, size, (bytes_of(pattern), 0, pattern[2]))


def map_from_fabric(slot: int, shared: bytes) -> None:
    vendor, handle, _, size = _buffers[slot]
    _mapped[slot] = _C.map_from_fabric(vendor, handle, shared, size)


def unmap_peer(slot: int) -> None:
    vendor, handle, _, size = _buffers[slot]
    _C.unmap(vendor, handle, _mapped.pop(slot), size)


def transfer(slot: int, engine: str, writing: bool, offset: int, size: int) -> None:
    """Moves bytes between the same places in the buffer and the peer's."""
    own, peers = _buffers[slot].address + offset, _mapped[slot] + offset
    target, source = (peers, own) if writing else (own, peers)
    _move(slot, engine, target, source, size)


def send(slot: int, own_offset: int, peers_offset: int, size: int) -> None:
    """Copies bytes from the buffer to the peer's."""
    _move(slot, "copy", _mapped[slot] + peers_offset, _buffers[slot].address + own_offset, size)


def _move(slot: int, engine: str, target: int, source: int, size: int) -> None:
    vendor, handle, _, _ = _buffers[slot]
    if engine == "kernel":
        _C.kernel_copy(vendor, handle, _kernels[slot], target, source, size)
    else:
        _C.copy(vendor, handle, target, source, size)


def compare(slot: int, offset: int, pattern: Pattern) -> None:
    """Judges the GPU's own buffer, as its own copy to the host shows it."""
    vendor, handle, address, _ = _buffers[slot]
    seed, start, size = pattern
    found = _C.download(vendor, handle, address + offset, size)
    if _stream(seed, size, False).startswith(found, start):
        return
    if not any(found):
        raise WrongBytesError("the bytes arrived as zeros")
    if found == bytes_of(pattern, inverted=True):
        raise WrongBytesError("the bytes never arrived")
    difference = int.from_bytes(found, "little") ^ int.from_bytes(bytes_of(pattern), "little")
    wrong = size - difference.to_bytes(size, "little").count(0)
    raise WrongBytesError(f"{wrong} of {size} bytes arrived wrong")
