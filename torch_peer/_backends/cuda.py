"""A native back end, joined to torch's CUDA state and allocators."""

import threading
from contextlib import ExitStack, suppress

import torch

from _torch_peer import _C
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import DriverError, ErrorKind, PeerError
from _torch_peer.support.fork import unforkable
from torch_peer._backends.adapter import grant_by_copy, vendor_errors
from torch_peer._backends.torch_start import start_through_torch
from torch_peer._torch_private import has_expandable_segments


class CudaBackend(NativeBackend):
    def __init__(self, vendor: Vendor) -> None:
        self._in_torch = self.has_guarded_current_device = torch.backends.cuda.is_built()
        if self._in_torch:
            start_through_torch(vendor)
        super().__init__(vendor)
        self._lock = threading.Lock()
        # Access ends with either context, so each pair that we enabled keeps both alive.
        self._enabled: dict[tuple[int, int], ExitStack] = {}
        self._granted: dict[tuple[int, int], str] = {}

    def current_device(self) -> int:
        if not self._in_torch:
            return super().current_device()
        with vendor_errors("torch.cuda.current_device"):
            return torch.cuda.current_device()

    def enable(self, device: int, peer: int) -> None:
        vendor, pair = self.vendor.name, (device, peer)
        with unforkable("enabling peer access"), self._lock, ExitStack() as undo:
            allocator = self._allocator_with_grants()
            contexts = undo.enter_context(_hold_contexts(vendor, device, peer))
            # First, because torch would remember a yes even if the peer limit refused it.
            changed = _C.enable_peer(vendor, device, peer)
            if changed:
                undo.callback(_C.disable_peer, vendor, device, peer)
            if allocator:
                grant_by_copy("cuda", device, peer)
                self._granted[pair] = allocator
            if changed:
                undo.pop_all()
                self._enabled.setdefault(pair, contexts)

    def disable(self, device: int, peer: int) -> None:
        vendor, pair = self.vendor.name, (device, peer)
        refusal = f"cannot disable peer access from cuda:{device} to cuda:{peer}"
        with unforkable("enabling peer access"), self._lock:
            allocator = self._granted.get(pair) or self._allocator_with_grants()
            if not (_C.has_context(vendor, device) and _C.has_context(vendor, peer)):
                return
            # Torch's grants on a pool leave no trace that we could read.
            ours = pair in self._enabled or pair in self._granted
            if allocator and (ours or allocator == "cudaMallocAsync"):
                raise PeerError(f"{refusal}: torch's allocator cannot revoke it under {allocator}")
            if pair in self._enabled:
                _C.disable_peer(vendor, device, peer)
                self._enabled.pop(pair).close()
            elif not self.vendor.transfers.enabling_leaves_traces and _is_enabled(
                vendor, device, peer
            ):
                raise PeerError(f"{refusal}: torch or another library enabled it, and relies on it")

    def _allocator_with_grants(self) -> str | None:
        """The allocator in use, if a context-level enable does not cover its memory."""
        if not self._in_torch:
            return None
        with vendor_errors("reading torch's allocator settings"):
            allocator = torch.cuda.get_allocator_backend()
            if allocator != "native":
                return allocator if allocator == "cudaMallocAsync" else None
            return "expandable_segments" if has_expandable_segments() else None


def _hold_contexts(vendor: str, *devices: int) -> ExitStack:
    with ExitStack() as held:
        for device in devices:
            _C.hold_context(vendor, device)
            held.callback(_release_context, vendor, device)
        return held.pop_all()


def _release_context(vendor: str, device: int) -> None:
    # Someone may have reset the device meanwhile, which released it for us.
    with suppress(DriverError):
        _C.release_context(vendor, device)


def _is_enabled(vendor: str, device: int, peer: int) -> bool:
    """No call reads this state, so enable the pair, and put it back if that changed it."""
    try:
        changed = _C.enable_peer(vendor, device, peer)
    except DriverError as error:
        if error.kind == ErrorKind.BUSY:  # no room for another peer, so this is not one
            return False
        raise
    if changed:
        _C.disable_peer(vendor, device, peer)
    return not changed
