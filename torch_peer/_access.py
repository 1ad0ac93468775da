"""Ask: may I use this pair? Yes if the driver says so, and no test has found it faulty."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from _torch_peer import _C
from _torch_peer.errors import InvalidDeviceError, PeerError
from _torch_peer.support.arguments import Pair, parse_device
from _torch_peer.support.fork import unforkable
from torch_peer._compile import fold, operators, question, untraced
from torch_peer._device import DeviceLike, DeviceType, resolve, resolve_set
from torch_peer._warm import with_warm_path

if TYPE_CHECKING:
    from _torch_peer.drivers.backend import Backend
    from _torch_peer.evidence.rules import Outcome

_NOT_GIVEN: Any = ...


@with_warm_path
def can_device_access_peer(
    device: DeviceLike, peer_device: DeviceLike = _NOT_GIVEN, *, peer: DeviceLike = _NOT_GIVEN
) -> bool:
    """Whether code running on ``device`` can reach memory on ``peer_device``.

    The answer is the driver's, as torch.cuda or torch.xpu gives it, unless a test has found the
    pair faulty: then it is False, with a ``PeerWarning``. Asking runs no test, creates no context
    and enables nothing. Under ``torch.compile`` the call becomes a constant.

    Args:
        device: an index, a string such as ``"cuda:0"``, a ``torch.device``, or ``None`` for the
            current device.
        peer_device: the device that owns the memory, in the same forms.
        peer: another name for ``peer_device``, as torch.xpu spells it.

    Example::

        >>> torch_peer.can_device_access_peer(0, 1)
        True

    .. note:: The first call starts the driver, which a forked child can then no longer use.
        ``topology(fork_safe=True)`` gives the same answers and leaves fork usable.
    """
    result: bool = fold("can_device_access_peer", (device, given_peer(peer_device, peer)))
    return result


def given_peer(peer_device: DeviceLike, peer: DeviceLike) -> DeviceLike:
    if peer is _NOT_GIVEN and peer_device is _NOT_GIVEN:
        raise TypeError("can_device_access_peer() is missing its argument 'peer_device'")
    if peer is not _NOT_GIVEN and peer_device is not _NOT_GIVEN:
        raise TypeError("can_device_access_peer() takes 'peer_device' or 'peer', not both")
    return peer_device if peer is _NOT_GIVEN else peer


@question("can_device_access_peer")
def answer(devices: Sequence[object], device_type: object) -> bool:
    """The whole query. It teaches the warm path what it finds."""
    result = _C.lookup(*devices) if device_type is None else None
    if result is not None:
        return result
    epoch = _C.epoch()
    backend, (device, peer) = resolve(devices, device_type)
    name = backend.device_type
    result = _C.lookup(f"{name}:{device}", f"{name}:{peer}")
    if result is None:
        faults = standing_faults(backend, (device, peer))
        result = _remembered_answer(backend, device, peer, faults, epoch)
    parsed = [parse_device(given) for given in devices]
    if [index for _, index in parsed] == [device, peer]:  # never the current device
        bare = device_type is None and all(named is None for named, _ in parsed)
        _C.remember(epoch, name, device, peer, result, devices[0], devices[1], bare)
    return result


def standing_faults(backend: "Backend", indices: Iterable[int]) -> "dict[Pair, Outcome]":
    """The caller may remember them: it hears of any change through `notices.listeners`."""
    with unforkable("an import"):
        from _torch_peer.evidence import known
    faults = known.faults(backend, indices)
    known.watch(backend)
    return faults


def _remembered_answer(
    backend: "Backend", device: int, peer: int, faults: "dict[Pair, Outcome]", epoch: int
) -> bool:
    """`epoch` is from before the faults were read, so that news cannot slip in between."""
    name = backend.device_type
    spelled = f"{name}:{device}", f"{name}:{peer}"
    if (device, peer) in faults:  # some drivers try the link to answer, so they are not asked
        from _torch_peer.evidence import explain

        explain.warn_of_vetoes(name, {(device, peer): faults[device, peer]})
        result: bool | None = False
    else:
        result = _C.lookup(*spelled)
    if result is None:
        result = backend.can_access(device, peer)
    _C.remember(epoch, name, device, peer, result, *spelled, False)
    return result


_C.connect(torch.device, lambda device_type, device, peer: answer((device, peer), device_type))


def _operator_under_a_mode(device_type: str, device: int, peer: int) -> bool:
    if torch.compiler.is_exporting():  # too late to record a check of the answer
        raise PeerError("the operator cannot be exported: call torch_peer.can_device_access_peer")
    return answer((device, peer), device_type)


operators.impl("can_device_access_peer", _operator_under_a_mode, "PythonTLSSnapshot")


def peer_access_matrix(device_type: DeviceType = None) -> tuple[tuple[bool, ...], ...]:
    """``can_device_access_peer(a, b)`` for all visible devices, as ``matrix[a][b]``.

    Args:
        device_type: ``"cuda"``, ``"xpu"`` or another type; by default, torch's accelerator.
    """
    result: tuple[tuple[bool, ...], ...] = fold("peer_access_matrix", None, device_type)
    return result


@question("peer_access_matrix")
def _matrix(devices: None, device_type: object) -> tuple[tuple[bool, ...], ...]:
    backend, indices = resolve_set(devices, device_type)
    epoch, faults = _C.epoch(), standing_faults(backend, indices)
    rows = []
    for device in indices:
        rows.append(tuple(_remembered_answer(backend, device, b, faults, epoch) for b in indices))
    return tuple(rows)


def supports_peer_atomics(device: DeviceLike, peer_device: DeviceLike) -> bool:
    """Whether ``device`` has access to ``peer_device`` with every atomic operation native.

    It is also False where the back end cannot tell; ``topology()`` gives None there.
    """
    result: bool = fold("supports_peer_atomics", (device, peer_device))
    return result


@question("supports_peer_atomics")
def _atomics(devices: Sequence[object], device_type: object) -> bool:
    backend, pair = resolve(devices, device_type)
    return answer(pair, backend.device_type) and bool(backend.has_atomics(*pair))


@untraced
def enable_peer_access(device: DeviceLike, peer_device: DeviceLike) -> None:
    """Lets kernels on ``device`` use torch tensors on ``peer_device``.

    It works one way, may be repeated, and leaves the current device as it was. It creates a
    context on both devices.

    Raises:
        PeerError: for a self pair, a pair without access or known to be faulty, or a ninth peer
            without NVSwitch.
    """
    backend, a, b = _reachable_pair("enable", device, peer_device)
    backend.enable(a, b)


@untraced
def disable_peer_access(device: DeviceLike, peer_device: DeviceLike) -> None:
    """Undoes ``enable_peer_access``. It does nothing if access is already off.

    .. warning:: If torch copied between the two devices while access was on, it believes for good
        that access is on. A later strided or converting copy then faults.

    Raises:
        PeerError: if something else enabled the pair, or torch's allocator cannot revoke access.
    """
    backend, a, b = _reachable_pair("disable", device, peer_device)
    backend.disable(a, b)


def _reachable_pair(
    verb: str, device: DeviceLike, peer_device: DeviceLike
) -> tuple["Backend", int, int]:
    backend, (a, b) = resolve((device, peer_device))
    name = backend.device_type
    action = f"cannot {verb} peer access from {name}:{a} to {name}:{b}"
    if a == b:
        raise InvalidDeviceError(f"{action}: they are the same device")
    fault = standing_faults(backend, (a, b)).get((a, b))
    if fault and verb == "enable":
        from _torch_peer.evidence import explain

        raise PeerError(f"{action}: {explain.reason_for(fault)}")
    if not fault and not answer((a, b), name):
        raise PeerError(f"{action}: the driver gives none; topology().link({a}, {b}) says why")
    return backend, a, b
