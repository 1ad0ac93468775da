"""Routes torch's own peer queries through torch_peer, and turns on the guards of its data."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from _torch_peer import _C
from _torch_peer.evidence import notices
from _torch_peer.support.fork import unforkable
from torch_peer._access import _NOT_GIVEN, answer, given_peer
from torch_peer._backends.registry import calling_torch
from torch_peer._compile import fold, is_tracing, question
from torch_peer._device import backend_of
from torch_peer._verify import permits
from torch_peer._warm import with_warm_path

NAME = "can_device_access_peer"
#: The modules of torch to patch. None is torch.accelerator.
DEVICE_TYPES = ("cuda", "xpu", None)
_KNOWN, _VERIFIED = f"torch.{NAME}", f"torch.{NAME}, verified"

_handles: list["Patch"] = []
_originals: dict[str | None, Callable[..., bool] | None] = {}

#: Compiled code guards on this.
is_verifying = False

#: The frameworks whose ranks each ask torch about one peer, until our plug-in replaces that code.
asking_rank_by_rank = {"vllm", "sglang"}


class Patch:
    """Undoes one ``patch_torch`` call, by ``undo()`` or at the end of a ``with`` block."""

    def __init__(self, verify: bool) -> None:
        self._verify = verify

    def undo(self) -> None:
        """Torch is restored once every handle is undone. Undoing twice is harmless."""
        if self in _handles:
            _handles.remove(self)
            _apply()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_torch(*, verify: bool = False) -> Patch:
    """Keeps unmodified code off the pairs of GPUs that are known to be faulty.

    Torch's copies between such a pair go through the host. ``can_device_access_peer`` in
    torch.cuda and torch.xpu becomes ours, so it says no there, and compiles with
    ``fullgraph=True``. torch.accelerator gets one too. Patching twice is harmless.

    Args:
        verify: also test a pair before it is first asked about or copied over, and a job's GPUs
            before its first NCCL group. Every rank of the job must do the same. It applies while
            any handle that asked for it is in force.

    Returns:
        A handle with ``undo()``, which is also a context manager.

    Raises:
        PeerError: with ``verify``, if a pair is faulty and an NCCL group already exists.
    """
    handle = Patch(verify)
    _handles.append(handle)
    try:
        _apply()
    except BaseException:
        handle.undo()
        raise
    return handle


def unpatched(device_type: str) -> Callable[..., bool]:
    """Torch's own function."""
    return _originals.get(device_type) or getattr(getattr(torch, device_type), NAME)


def _apply() -> None:
    global is_verifying
    with unforkable("an import"):
        from torch_peer._protect import switch
    is_verifying = any(handle._verify for handle in _handles)
    _replace_queries()
    _choose_paths()
    if _handles:
        switch.turn_on(is_verifying)
    else:
        switch.turn_off()


def _choose_paths() -> None:
    """The warm path knows only each pair's own answer, and never tests."""
    for device_type in list(_originals):
        _C.set_warm(_routed_for(device_type).func, not (is_verifying or notices.fingerprint()))


notices.listeners.append(_choose_paths)


def _replace_queries() -> None:
    for device_type in DEVICE_TYPES:
        module, routed = getattr(torch, device_type or "accelerator"), _routed_for(device_type)
        if _handles and device_type not in _originals:
            original = getattr(module, NAME, None)
            if device_type or original is None:
                _originals[device_type] = original
                routed.__dict__.update(__name__=NAME, __doc__=getattr(original, "__doc__", None))
                setattr(module, NAME, routed)
        elif not _handles and device_type in _originals:
            original = _originals.pop(device_type)
            if original is None:
                delattr(module, NAME)
            else:
                setattr(module, NAME, original)


@functools.cache
def _routed_for(device_type: str | None) -> "functools.partial[bool]":
    """The same object for every patch, since compiled code guards on which it is."""
    with unforkable("an import"):  # older torch has not loaded it, and only a patch needs it
        import pkgutil

    def can_device_access_peer(
        device: Any, peer_device: Any = _NOT_GIVEN, *, peer: Any = _NOT_GIVEN
    ) -> bool:
        devices = device, given_peer(peer_device, peer)
        if not is_tracing() and getattr(calling_torch, "now", False):
            original = _originals.get(device_type)
            if original is not None:
                return original(*devices)
        result: bool = fold(_VERIFIED if is_verifying else _KNOWN, devices, device_type)
        return result

    # Pickled by its name, as torch's own is. Ray sends the partial to its workers, and
    # multiprocessing sends what is inside.
    by_name = pkgutil.resolve_name, (f"torch.{device_type or 'accelerator'}:{NAME}",)
    # Dynamo looks torch.cuda's function up by name, possibly after the patch, and refuses to
    # trace whichever function it finds. It looks inside a partial first.
    routed = functools.partial(with_warm_path(can_device_access_peer, device_type, by_name))
    vars(routed)["__reduce_ex__"] = lambda protocol: by_name
    return routed


@question(_KNOWN)
def _answer_for_torch(devices: Sequence[object], device_type: object) -> bool:
    result = answer(devices, device_type)
    return result and not _must_refuse_all(devices, device_type)


@question(_VERIFIED)
def _verified_answer_for_torch(devices: Sequence[object], device_type: object) -> bool:
    result = permits(devices, device_type, one_way=True)
    return result and not _must_refuse_all(devices, device_type)


def _must_refuse_all(devices: Sequence[object], device_type: object) -> bool:
    """If one such rank hears no and another yes, they choose different collectives, and hang."""
    if not any(name in sys.modules for name in asking_rank_by_rank):
        return False
    from torch_peer._protect import avoided, collectives

    if collectives.job_has_veto is not None:
        return collectives.job_has_veto
    backend = backend_of(devices, device_type)
    return avoided.is_avoided(backend.device_type, range(backend.device_count()))
