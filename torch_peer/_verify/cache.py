"""Verdicts on disk, by GPU UUID. Any trouble with the disk is a miss, never an error."""

import fcntl
import hashlib
import json
import os
import stat
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

from .. import _host
from .model import Status, Verdict

#: Raise it whenever the checks or the file change, so that older results are ignored.
PROBE_VERSION = 1

Key = tuple[str, str]

# The rest may pass, so they serve only callers who were already waiting when they were found.
_LASTING = ("verified", "corrupt")
_KERNEL_MODULES = ("/sys/module/nvidia/version", "/sys/module/i915/version")
_MAX_BYTES = 32 << 20
_MAX_AGE = 90 * 24 * 3600

# File locks exclude other processes only, so threads also take turns.
_thread_locks: dict[int, threading.Lock] = {}


def _folder() -> Path:
    override = os.environ.get("TORCH_PEER_CACHE_DIR")
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    return Path(os.path.expanduser(override) if override else os.path.join(base, "torch_peer"))


class Cache:
    """One file for each boot of a host, driver and probe version."""

    def __init__(self, device_type: str, driver: str) -> None:
        # With no boot id, nothing says when results go stale: they serve this call alone.
        boot = _host.boot_id() or os.urandom(16).hex()
        modules = [_host.read_line(path) for path in _KERNEL_MODULES]
        scope = [PROBE_VERSION, device_type, driver, modules, boot, _host.simulation()]
        self._scope = hashlib.sha256(json.dumps(scope).encode()).hexdigest()[:32]
        self._path = _folder() / f"verified-{self._scope}.json"

    def read(self, since: float, refresh: bool) -> dict[Key, Verdict]:
        """The verdicts that a call begun at `since` may use."""
        now = time.time()
        return {
            key: verdict
            for key, (verdict, written) in self._entries().items()
            if since <= written <= now or (verdict.status in _LASTING and not refresh)
        }

    def write(self, verdicts: Mapping[Key, Verdict]) -> None:
        now = time.time()
        entries = self._entries() | {key: (verdict, now) for key, verdict in verdicts.items()}
        pairs = [[*key, v.status, v.reason, v.checks, at] for key, (v, at) in entries.items()]
        text = json.dumps({"digest": self._digest(pairs), "pairs": pairs})
        with suppress(OSError):
            descriptor, temporary = tempfile.mkstemp(".tmp", "verified-", self._path.parent)
            try:
                with open(descriptor, "w") as file:
                    file.write(text)
                os.replace(temporary, self._path)
            finally:
                Path(temporary).unlink(missing_ok=True)
            self._remove_old_files(now)

    @contextmanager
    def turn(self, deadline: float) -> Iterator[bool]:
        """Waits until nobody else is probing this host. Yields False if the deadline came first."""
        lock = _thread_locks.setdefault(os.getpid(), threading.Lock())
        with ExitStack() as held:
            if not lock.acquire(timeout=max(0.0, deadline - time.monotonic())):
                yield False
                return
            held.callback(lock.release)
            in_time = True
            with suppress(OSError):  # nowhere to put a lock: go ahead alone
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
                descriptor = os.open(self._path.with_suffix(".lock"), flags, 0o600)
                held.callback(os.close, descriptor)
                in_time = not _is_private(descriptor) or _lock(descriptor, deadline)
            yield in_time

    def _digest(self, pairs: Any) -> str:
        # Ties the verdicts to this scope, and catches damage that leaves valid JSON.
        return hashlib.sha256(json.dumps([self._scope, pairs]).encode()).hexdigest()

    def _entries(self) -> dict[Key, tuple[Verdict, float]]:
        try:
            with open(os.open(self._path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                stored = json.loads(file.read(_MAX_BYTES)) if _is_private(file.fileno()) else {}
            if stored["digest"] != self._digest(stored["pairs"]):
                return {}
            return {
                (accessor, owner): (Verdict(status, reason, tuple(checks)), float(written))
                for accessor, owner, status, reason, checks, written in stored["pairs"]
                if status in get_args(Status)
            }
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            return {}

    def _remove_old_files(self, now: float) -> None:
        """Each boot leaves a file behind."""
        for path in self._path.parent.glob("verified-" + "[0-9a-f]" * 32 + ".json"):
            if now - path.stat().st_mtime > _MAX_AGE:
                path.unlink()
                path.with_suffix(".lock").unlink(missing_ok=True)


def _is_private(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    ours = status.st_uid == os.geteuid() and not status.st_mode & 0o022
    return ours and stat.S_ISREG(status.st_mode)


def _lock(descriptor: int, deadline: float) -> bool:
    """A POSIX lock: it ends with its process, forked children do not inherit it, and NFS has it."""
    while True:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except (BlockingIOError, PermissionError):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
