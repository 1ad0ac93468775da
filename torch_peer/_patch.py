"""Routes torch's own peer queries through torch_peer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._access import _NOT_GIVEN, ask, given_peer
from ._backends import registry
from ._backends.adapter import calling_torch
from ._compile import answer, is_tracing
from ._device import resolve
from ._proof import is_vetoed

NAME = "can_device_access_peer"

_handles: list[Patch] = []
_originals: dict[Any, Callable[..., bool] | None] = {}


class Patch:
    """Undoes one ``patch_torch`` call, by ``undo()`` or at the end of a ``with`` block."""

    def __init__(self, verify: bool) -> None:
        self._verify = verify

    def undo(self) -> None:
        """Torch is restored once every handle is undone. Undoing twice is harmless."""
        if self in _handles:
            _handles.remove(self)
            _apply()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_torch(*, verify: bool = False) -> Patch:
    """Makes unmodified code ask torch_peer, so that it compiles with ``fullgraph=True``.

    It replaces ``can_device_access_peer`` in torch.cuda and torch.xpu, and adds one to
    torch.accelerator unless torch has its own. Patching twice is harmless.

    Args:
        verify: answer False for a pair that ``verify_peer_access`` finds faulty. The test runs at
            the first query, and applies while any handle that asked for it is in force.

    Returns:
        A handle with ``undo()``, which is also a context manager.
    """
    handle = Patch(verify)
    _handles.append(handle)
    _apply()
    return handle


def _apply() -> None:
    registry.invalidate_compiled()
    if _handles and not _originals:
        for module, device_type in (
            (torch.cuda, "cuda"),
            (torch.xpu, "xpu"),
            (torch.accelerator, None),
        ):
            original = getattr(module, NAME, None)
            if device_type is None and original is not None:
                continue
            _originals[module] = original
            # Dynamo looks torch.cuda's function up by name, possibly after this, and refuses to
            # trace whichever function it finds. It looks inside a partial first.
            routed = functools.partial(_routed, device_type, original)
            routed.__dict__.update(__name__=NAME, __doc__=getattr(original, "__doc__", None))
            setattr(module, NAME, routed)
    while _originals and not _handles:
        module, original = _originals.popitem()
        if original is None:
            delattr(module, NAME)
        else:
            setattr(module, NAME, original)


def _routed(
    device_type: str | None,
    original: Callable[..., bool] | None,
    /,
    device: Any,
    peer_device: Any = _NOT_GIVEN,
    *,
    peer: Any = _NOT_GIVEN,
) -> bool:
    devices = device, given_peer(peer_device, peer)
    if not is_tracing() and original is not None and getattr(calling_torch, "now", False):
        return original(*devices)
    return answer(_ask_and_verify, devices, device_type)


def _ask_and_verify(devices: Sequence[object], device_type: object) -> bool:
    backend, pair = resolve(devices, device_type)
    if not ask(pair, backend.device_type):
        return False
    return not (
        any(handle._verify for handle in _handles) and is_vetoed(backend.device_type, *pair)
    )
