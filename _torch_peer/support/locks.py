"""Locks between processes and threads. The package filelock would take 123 ms to import."""

import fcntl
import os
import stat
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

# File locks exclude other processes only, so threads also take turns.
_thread_locks: dict[tuple[int, Path], threading.Lock] = {}


def try_lock(path: Path, held: ExitStack) -> bool:
    """Takes a lock until `held` closes, and returns False at once if someone else has it.

    It is a POSIX lock: it ends with its process, a fork does not pass it on, and NFS has it.
    """
    thread_lock = _thread_locks.setdefault((os.getpid(), path), threading.Lock())
    if not thread_lock.acquire(blocking=False):
        return False
    with ExitStack() as attempt:
        attempt.callback(thread_lock.release)
        with suppress(OSError):  # nowhere to put a lock: go ahead alone
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            attempt.callback(os.close, descriptor)
            if is_private(descriptor) and not _lock_file(descriptor):
                return False
        held.push(attempt.pop_all())
    return True


def _lock_file(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_private(descriptor: int) -> bool:
    """Whether an open file is a plain one that only this user can write."""
    status = os.fstat(descriptor)
    others_can_write = bool(status.st_mode & 0o022)
    return status.st_uid == os.geteuid() and not others_can_write and stat.S_ISREG(status.st_mode)
