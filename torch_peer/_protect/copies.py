"""Stands in front of ``aten::copy_``, in which every copy of torch's between two GPUs ends.

A kernel in Python costs microseconds, so it is there only while some pair may need it.
"""

import functools
import os
import threading
from typing import Any

import torch

from torch_peer import _torch_private
from torch_peer._protect import avoided, staging

_ON_HOST = -1

_locks: dict[int, threading.RLock] = {}
# The devices that a guard has seen at either end of a copy between two GPUs, by device type.
_copied_between: dict[str, set[int]] = {}


def devices_copied_between(device_type: str) -> set[int]:
    """The GPUs between which this process is known to have copied. They count as its job's."""
    return _copied_between.get(device_type, set()).copy()


class CopyGuard:
    """Sends one device type's copies through the host, where their pair is vetoed.

    Installing it starts no driver. The first copy shows whether it is needed, and if it is not, it
    removes itself.
    """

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
        """Puts our kernel in front of torch's, and forgets which copies may be direct."""
        with _lock():
            self._changes += 1
            self._direct = set()  # a new one, as another thread may be about to add to the old
            if self._library:
                return
            self._library = torch.library.Library("aten", "IMPL")
            dense_key = self._device_type.upper()
            for key in (dense_key, f"Quantized{dense_key}"):
                kernel = self._kernel_over(torch.library.get_kernel("aten::copy_", key))
                self._library.impl("copy_", kernel, key, with_keyset=True)
                self._kernels.append(torch.library.get_kernel("aten::copy_", key))

    def remove(self) -> None:
        """Leaves copies to torch's own kernel."""
        with _lock():
            if self._library:
                _torch_private.unregister(self._library)
                self._library = None

    def note_pass(self) -> None:
        """Has the next copy look whether a test has left anything to guard against."""
        self._changes += 1

    def _kernel_over(self, original: Any) -> Any:
        """Our kernel. A direct copy may cost 5 microseconds more, so its path makes few calls."""
        call_original = original.call_boxed
        # A tensor subclass or a mode has seen the copy already, and must not see our own calls.
        without_overrides = _torch_private.without_torch_function

        def copy_(
            keys: Any, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False
        ) -> torch.Tensor:
            with without_overrides():
                indices = target.get_device(), source.get_device()
                if indices not in self._direct and self._must_stage(target, source):
                    copy = functools.partial(_blocking_copy, original, keys)
                    staging.copy_through_host(target, source, copy)
                    return target
            if self._changes_reviewed != self._changes:
                self._remove_if_needless()
            call_original(keys, target, source, non_blocking)
            return target

        return _torch_private.never_traced(copy_)

    def _must_stage(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        """Whether this copy must go through the host. A no is remembered in `_direct`."""
        direct = self._direct  # before deciding, as `install` may replace it meanwhile
        indices = target.get_device(), source.get_device()
        if _ON_HOST not in indices and indices[0] != indices[1]:
            if target.device.type != source.device.type:  # its index is not one of ours
                return False
            _copied_between.setdefault(self._device_type, set()).update(indices)
            if avoided.is_avoided(self._device_type, indices):
                return True
        direct.add(indices)
        return False

    def _remove_if_needless(self) -> None:
        changes = self._changes
        self._changes_reviewed = changes
        if avoided.may_avoid_any(self._device_type):
            return
        with _lock():
            if changes == self._changes:  # or it may be needed after all
                self.remove()


def _blocking_copy(kernel: Any, keys: Any, target: torch.Tensor, source: torch.Tensor) -> None:
    non_blocking = False
    kernel.call_boxed(keys, target, source, non_blocking)


def _lock() -> threading.RLock:
    """The lock of all guards. There is one for each process, as a fork would leave it held."""
    return _locks.setdefault(os.getpid(), threading.RLock())
