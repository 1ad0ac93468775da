"""What the helper of a measurement does. A buffer's first half is sent, and its second receives."""

import functools
from collections.abc import Sequence

from _torch_peer import _C
from _torch_peer.drivers import vendors
from _torch_peer.errors import WrongBytesError
from _torch_peer.helper import worker
from _torch_peer.helper.worker import Pattern, buffer

#: Buffers are filled and compared in such pieces, which stay in the CPU's cache.
PIECE = 1 << 20

#: The size and number of copies, back to back.
Run = tuple[int, int]

_filled: set[int] = set()


def _patterns(seed: int, slot: int, size: int) -> list[Pattern]:
    """No two pieces are alike on any GPU, so what an earlier pair left behind cannot pass."""
    return [(seed, (slot << 8 | n) % worker.PATTERNS, PIECE) for n in range(size // PIECE)]


def _target(slot: int) -> int:
    return buffer(slot).address + buffer(slot).size // 2


def fill_once(slot: int, seed: int) -> None:
    """It also times a copy within the GPU: what fails even there says nothing about a link."""
    if slot not in _filled:
        worker.fill(slot, [(p, False) for p in _patterns(seed, slot, buffer(slot).size // 2)])
        time_direct(slot, slot, [(16, 1)])
        _filled.add(slot)


def connect(slot: int, peer: int) -> None:
    vendor, handle, _, _ = buffer(slot)
    _, owner, address, size = buffer(peer)
    if vendors.BY_NAME[vendor].transfers.in_one_process:
        _C.map(vendor, handle, _C.share(vendor, owner, address), size)
    else:
        _C.enable_peer(vendor, handle, owner)


def disconnect(slot: int, peer: int) -> None:
    vendor, handle, _, _ = buffer(slot)
    _, owner, address, size = buffer(peer)
    if vendors.BY_NAME[vendor].transfers.in_one_process:
        _C.unmap(vendor, handle, address, size)
    else:
        _C.disable_peer(vendor, handle, owner)


def time_direct(slot: int, peer: int, runs: Sequence[Run]) -> list[float]:
    vendor, handle, source, _ = buffer(slot)
    return _C.time_copies(vendor, handle, buffer(peer).handle, _target(peer), source, list(runs))


def time_staged(slot: int, peer: int, runs: Sequence[Run]) -> list[float]:
    """For a pair that is not connected. Unless the driver stages, it is two copies in turn."""
    vendor, handle, source, _ = buffer(slot)
    if vendors.BY_NAME[vendor].transfers.driver_stages_copies:
        return time_direct(slot, peer, runs)
    owner, host = buffer(peer).handle, _host_memory(slot)
    out = _C.time_copies(vendor, handle, handle, host, source, list(runs))
    back = _C.time_copies(vendor, owner, owner, _target(peer), host, list(runs))
    return [sum(legs) for legs in zip(out, back, strict=True)]


@functools.cache
def _host_memory(slot: int) -> int:
    """Each GPU has its own, which the driver may put on that GPU's node."""
    vendor, handle, _, size = buffer(slot)
    return _C.allocate_on_host(vendor, handle, size // 2)


def compare(slot: int, peer: int, seed: int, size: int) -> None:
    """Whether the peer has received the GPU's bytes."""
    for n, pattern in enumerate(_patterns(seed, slot, size)):
        try:
            worker.compare(peer, buffer(peer).size // 2 + n * PIECE, pattern)
        except WrongBytesError as error:
            raise WrongBytesError(f"{error}, in MiB {n + 1} of {size // PIECE}") from None
