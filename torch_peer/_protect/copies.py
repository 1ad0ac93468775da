"""Stands in front of ``aten::copy_``, in which every copy of torch's between two GPUs ends.

A kernel in Python costs microseconds, so it is there only while some pair may need it.
"""

import os
import threading
from typing import Any

import torch

from torch_peer import _torch_private
from torch_peer._protect import avoided, staging

_ON_HOST = -1

_locks: dict[int, threading.RLock] = {}


class CopyGuard:
    """That of one device type. It starts no driver: the first copy shows whether it is needed."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        self._library: torch.library.Library | None = None
        # Another thread may be inside one of our kernels when it is removed, so none is freed.
        self._kernels: list[object] = []
        #: The indices of targets and sources that have been found to need no staging.
        self._direct: set[tuple[int, int]] = set()
        #: It grows whenever the guard may have become needed or needless.
        self._changes = 0
        self._changes_reviewed = -1

    def install(self) -> None:
        """If it is installed already, it forgets what it has decided."""
        with _lock():
            self._changes += 1
            self._direct = set()  # a new one, as another thread may be about to add to the old
            if self._library:
                return
            self._library = torch.library.Library("aten", "IMPL")
            for key in (self._device_type.upper(), f"Quantized{self._device_type.upper()}"):
                kernel = self._kernel_over(torch.library.get_kernel("aten::copy_", key))
                self._library.impl("copy_", kernel, key, with_keyset=True)
                self._kernels.append(torch.library.get_kernel("aten::copy_", key))

    def remove(self) -> None:
        with _lock():
            if self._library:
                _torch_private.unregister(self._library)
                self._library = None

    def _kernel_over(self, original: Any) -> Any:
        call_original = original.call_boxed
        # A tensor subclass or a mode has seen the copy already, and must not see our own calls.
        without_overrides = _torch_private.without_torch_function

        def copy_(
            keys: Any, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False
        ) -> torch.Tensor:
            with without_overrides():
                indices = target.get_device(), source.get_device()
                if indices not in self._direct and self._must_stage(target, source):
                    staging.copy_through_host(
                        target, source, lambda to, from_: call_original(keys, to, from_, False)
                    )
                    return target
            if self._changes_reviewed != self._changes:
                self._remove_if_needless()
            call_original(keys, target, source, non_blocking)
            return target

        return _torch_private.never_traced(copy_)

    def _must_stage(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        direct, indices = self._direct, (target.get_device(), source.get_device())
        if _ON_HOST not in indices:
            if target.device.type != source.device.type:  # its index is not one of ours
                return False
            if avoided.is_avoided(self._device_type, indices):
                return True
        direct.add(indices)
        return False

    def note_test(self) -> None:
        """A test may have left nothing to guard against."""
        self._changes += 1

    def _remove_if_needless(self) -> None:
        changes = self._changes_reviewed = self._changes
        if not avoided.may_avoid_any(self._device_type):
            with _lock():
                if changes == self._changes:
                    self.remove()


def _lock() -> threading.RLock:
    """One for each process, as a fork would leave it held."""
    return _locks.setdefault(os.getpid(), threading.RLock())
