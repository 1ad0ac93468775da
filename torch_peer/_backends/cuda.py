"""The native cuda back end, joined to torch's CUDA state and allocators."""

import threading
from contextlib import ExitStack, suppress

import torch

from .. import _C
from .._errors import DriverError, PeerError
from .._fork import unforkable
from .adapter import grant_by_copy, vendor_errors
from .native import NativeBackend, all_handles
from .torch_start import start_through_torch


class CudaBackend(NativeBackend):
    def __init__(self) -> None:
        self.follows_torch_cuda = torch.backends.cuda.is_built()
        if self.follows_torch_cuda:
            start_through_torch("cuda", torch.cuda)
        super().__init__("cuda", all_handles("cuda"))
        self._lock = threading.Lock()
        # Access ends with either context, so each pair that we enabled keeps both alive.
        self._enabled: dict[tuple[int, int], ExitStack] = {}
        self._granted: dict[tuple[int, int], str] = {}

    def current_device(self) -> int:
        if not self.follows_torch_cuda:
            return super().current_device()
        with vendor_errors("torch.cuda.current_device"):
            return torch.cuda.current_device()

    def enable(self, device: int, peer: int) -> None:
        pair = device, peer
        with unforkable("enabling peer access"), self._lock, ExitStack() as undo:
            allocator = self._allocator_with_grants()
            contexts = undo.enter_context(_hold_contexts(device, peer))
            # First, because torch would remember a yes even if the peer limit refused it.
            changed = _C.enable_peer("cuda", device, peer)
            if changed:
                undo.callback(_C.disable_peer, "cuda", device, peer)
            if allocator:
                grant_by_copy("cuda", device, peer)
                self._granted[pair] = allocator
            if changed:
                undo.pop_all()
                self._enabled.setdefault(pair, contexts)

    def disable(self, device: int, peer: int) -> None:
        pair = device, peer
        refusal = f"cannot disable peer access from cuda:{device} to cuda:{peer}"
        with unforkable("enabling peer access"), self._lock:
            allocator = self._granted.get(pair) or self._allocator_with_grants()
            if not (_C.has_context("cuda", device) and _C.has_context("cuda", peer)):
                return
            # Torch's grants on a pool leave no trace that we could read.
            ours = pair in self._enabled or pair in self._granted
            if allocator and (ours or allocator == "cudaMallocAsync"):
                raise PeerError(f"{refusal}: torch's allocator cannot revoke it under {allocator}")
            if pair in self._enabled:
                _C.disable_peer("cuda", device, peer)
                self._enabled.pop(pair).close()
            elif _is_enabled(device, peer):
                raise PeerError(f"{refusal}: torch or another library enabled it, and relies on it")

    def _allocator_with_grants(self) -> str | None:
        """The allocator in use, if a context-level enable does not cover its memory."""
        if not self.follows_torch_cuda:
            return None
        with vendor_errors("reading torch's allocator settings"):
            allocator = torch.cuda.get_allocator_backend()
            if allocator != "native":
                return allocator if allocator == "cudaMallocAsync" else None
            snapshot = torch.cuda.memory._snapshot()
        expandable = snapshot["allocator_settings"]["expandable_segments"] or any(
            segment["is_expandable"] for segment in snapshot["segments"]
        )
        return "expandable_segments" if expandable else None


def _hold_contexts(*devices: int) -> ExitStack:
    with ExitStack() as held:
        for device in devices:
            _C.hold_context("cuda", device)
            held.callback(_release_context, device)
        return held.pop_all()


def _release_context(device: int) -> None:
    # Someone may have reset the device meanwhile, which released it for us.
    with suppress(DriverError):
        _C.release_context("cuda", device)


def _is_enabled(device: int, peer: int) -> bool:
    """No call reads this state, so enable the pair, and put it back if that changed it."""
    try:
        changed = _C.enable_peer("cuda", device, peer)
    except DriverError as error:
        if error.name == "CUDA_ERROR_TOO_MANY_PEERS":
            return False
        raise
    if changed:
        _C.disable_peer("cuda", device, peer)
    return not changed
