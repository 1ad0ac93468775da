"""What a helper process can be asked to do. Devices are named by UUID."""

import random
from typing import Any, NamedTuple

from .. import _C
from .._backends.native import NativeBackend, handles_by_uuid, if_offered, normal_pci_address
from .._errors import MISSING_LIBRARY, DriverError, NoDevicesError, PeerError

BUFFER_BYTES = 64 * 1024

# How drivers say that a host is not set up for fabric handles.
_NO_FABRIC = ("CUDA_ERROR_NOT_PERMITTED", "CUDA_ERROR_NOT_SUPPORTED", "CUDA_ERROR_INVALID_VALUE")
# Patterns hold neither 0x00 nor 0xff, so they and their inverses have no zero byte.
_NON_ZERO = bytes([0x5A, *range(1, 255), 0xA5])
_INVERTED = bytes(reversed(range(256)))


def describe(device_types: list[str], uuids: list[str] | None) -> dict[str, Any]:
    from dataclasses import asdict

    from .._topology.describe import describe

    causes = []
    for device_type in device_types:
        try:
            known = {} if uuids is None else handles_by_uuid(device_type)
            handles = [known[uuid] for uuid in uuids or () if uuid in known]
            backend = NativeBackend(device_type, handles)
        except (NoDevicesError, DriverError) as error:
            if isinstance(error, DriverError) and error.name != MISSING_LIBRARY:
                raise
            causes.append(str(error))
            continue
        count = backend.device_count() if uuids is None else len(handles)
        return asdict(describe(backend, range(count)))
    raise NoDevicesError("no accelerator was found: " + "; ".join(causes))


def try_fabric_handle(uuid: str) -> bool:
    try:
        return _C.exchange_fabric_handle("cuda", _handle_of("cuda", uuid))
    except DriverError as error:
        if error.name in _NO_FABRIC:
            return False
        raise


def _handle_of(device_type: str, uuid: str) -> int:
    handles = handles_by_uuid(device_type)
    if uuid not in handles:
        raise PeerError(f"the helper process cannot see GPU {uuid}")
    return handles[uuid]


class _Bench(NamedTuple):
    device_type: str
    handle: int
    buffer: int
    kernel: int


_benches: dict[str, _Bench] = {}


def prepare(uuid: str, device_type: str) -> str | None:
    """Gives a device its context, buffer and kernel. Returns its PCI address, if known."""
    handle = _handle_of(device_type, uuid)
    if uuid not in _benches:
        if _C.is_exclusive(device_type, handle):
            raise PeerError("it is in an exclusive compute mode, and a test would lock the job out")
        _C.hold_context(device_type, handle)
        buffer = _C.allocate(device_type, handle, BUFFER_BYTES)
        kernel = _C.load_kernel(device_type, handle) if device_type == "cuda" else 0
        _benches[uuid] = _Bench(device_type, handle, buffer, kernel)
    address = if_offered(lambda: _C.pci_address(device_type, handle))
    return normal_pci_address(address) if address else None


def share(uuid: str) -> str:
    device_type, handle, buffer, _ = _benches[uuid]
    return _C.share(device_type, handle, buffer).hex()


def map_peer(uuid: str, shared: str) -> int:
    device_type, handle, _, _ = _benches[uuid]
    return _C.map(device_type, handle, bytes.fromhex(shared), BUFFER_BYTES)


def unmap_peer(uuid: str, mapped: int) -> None:
    device_type, handle, _, _ = _benches[uuid]
    _C.unmap(device_type, handle, mapped, BUFFER_BYTES)


def _pattern(seed: int) -> bytes:
    return random.Random(seed).randbytes(BUFFER_BYTES).translate(_NON_ZERO)


def fill(uuid: str, seed: int, inverted: bool) -> None:
    """Fills the device's own buffer with a pattern, or with what differs from it in every bit."""
    device_type, handle, buffer, _ = _benches[uuid]
    _C.upload(
        device_type, handle, buffer, _pattern(seed).translate(_INVERTED if inverted else None)
    )


def transfer(uuid: str, mapped: int, writing: bool, by_kernel: bool) -> None:
    device_type, handle, buffer, kernel = _benches[uuid]
    target, source = (mapped, buffer) if writing else (buffer, mapped)
    if by_kernel:
        _C.kernel_copy(device_type, handle, kernel, target, source, BUFFER_BYTES)
    else:
        _C.copy(device_type, handle, target, source, BUFFER_BYTES)


def compare(uuid: str, seed: int) -> str | None:
    """What is wrong with the device's own buffer, as its own copy to the host shows it."""
    device_type, handle, buffer, _ = _benches[uuid]
    found, expected = _C.download(device_type, handle, buffer, BUFFER_BYTES), _pattern(seed)
    if found == expected:
        return None
    if not any(found):
        return "the bytes arrived as zeros"
    if found == expected.translate(_INVERTED):
        return "the bytes never arrived"
    wrong = sum(a != b for a, b in zip(found, expected, strict=True))
    return f"{wrong} of {BUFFER_BYTES} bytes arrived wrong"
