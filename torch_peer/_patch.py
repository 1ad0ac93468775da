"""Routes torch's own peer queries through torch_peer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from _torch_peer import _C
from _torch_peer.fork import unforkable

from ._access import _NOT_GIVEN, driver_claim, given_peer
from ._backends.registry import calling_torch
from ._compile import fold, is_tracing
from ._verify import permits
from ._warm import with_warm_path

NAME = "can_device_access_peer"
#: The modules of torch to patch. None is torch.accelerator.
DEVICE_TYPES = ("cuda", "xpu", None)

_handles: list["Patch"] = []
_originals: dict[str | None, Callable[..., bool] | None] = {}

#: Compiled code guards on this: empty without `verify`, and else the same while the vetoes are.
vetoes = ""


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
    """Makes unmodified code ask torch_peer, so that it compiles with ``fullgraph=True``.

    It replaces ``can_device_access_peer`` in torch.cuda and torch.xpu, and adds one to
    torch.accelerator unless torch has its own. Patching twice is harmless.

    Args:
        verify: answer False for a pair that the transfer test finds faulty. A pair is tested when
            it is first asked about. It applies while any handle that asked for it is in force.

    Returns:
        A handle with ``undo()``, which is also a context manager.
    """
    if verify:
        with unforkable("an import"):
            from _torch_peer.verify import evidence
        evidence.listeners.add(_update_vetoes)
    handle = Patch(verify)
    _handles.append(handle)
    _apply()
    return handle


def unpatched(device_type: str) -> Callable[..., bool]:
    """Torch's own function."""
    return _originals.get(device_type) or getattr(getattr(torch, device_type), NAME)


def _is_verifying() -> bool:
    return any(handle._verify for handle in _handles)


def _update_vetoes() -> None:
    global vetoes
    if _is_verifying():
        from _torch_peer.verify import evidence

        vetoes = evidence.fingerprint()
    else:
        vetoes = ""


def _apply() -> None:
    _update_vetoes()
    for device_type in DEVICE_TYPES:
        module, routed = getattr(torch, device_type or "accelerator"), _routed_for(device_type)
        _C.set_warm(routed.func, not _is_verifying())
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
        return fold(_claimed_and_permitted if vetoes else driver_claim, devices, device_type)

    # Pickled by its name, as torch's own is. Ray sends the partial to its workers, and
    # multiprocessing sends what is inside.
    by_name = pkgutil.resolve_name, (f"torch.{device_type or 'accelerator'}:{NAME}",)
    # Dynamo looks torch.cuda's function up by name, possibly after the patch, and refuses to
    # trace whichever function it finds. It looks inside a partial first.
    routed = functools.partial(with_warm_path(can_device_access_peer, device_type, by_name))
    vars(routed)["__reduce_ex__"] = lambda protocol: by_name
    return routed


def _claimed_and_permitted(devices: Sequence[object], device_type: object) -> bool:
    return permits(devices, device_type, one_way=True)
