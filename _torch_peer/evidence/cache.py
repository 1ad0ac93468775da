"""Outcomes on disk, by GPU key. Any trouble with the disk is a miss, never an error."""

import fcntl
import hashlib
import json
import os
import stat
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from _torch_peer.drivers.interface import Vendor
from _torch_peer.evidence import notices
from _torch_peer.evidence.rules import Outcome
from _torch_peer.support import host, log, settings
from _torch_peer.support.arguments import KeyPair
from _torch_peer.support.deadline import Deadline

#: Raise it whenever the checks or the file change, so that older results are ignored.
TEST_VERSION = 4

Entry = tuple[KeyPair, Outcome]

_MAX_BYTES = 32 << 20
_MAX_AGE = 90 * 24 * 3600
# With no boot id, nothing says when results go stale: they serve this process alone.
_NO_BOOT_ID = os.urandom(16).hex()
# File locks exclude other processes only, so threads also take turns.
_thread_locks: dict[tuple[int, Path], threading.Lock] = {}


def scope_of(vendor: Vendor, driver: str) -> str:
    """Returns the name of a cache, which is new for each boot, driver and version of the test."""
    modules = [host.kernel_module_version(name) for name in vendor.kernel_modules]
    boot = host.boot_id() or _NO_BOOT_ID
    facts = [TEST_VERSION, vendor.name, driver, modules, boot, settings.simulation()]
    return _digest(facts)[:32]


class Cache:
    """The file of one scope, and the locks that lie beside it."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self._path = Path(settings.cache_folder(), f"verified-{scope}.json")

    def version(self) -> object:
        """Returns a value that changes whenever the file does."""
        try:
            status = self._path.stat()
        except OSError:
            return None
        return self._path, status.st_ino, status.st_ctime_ns, status.st_size

    def read(self) -> list[Entry]:
        """Returns the file's outcomes, or none if it is missing, damaged or someone else's."""
        try:
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            with open(descriptor, "rb") as file:
                if not _is_private(descriptor):
                    return []
                text = file.read(min(os.fstat(descriptor).st_size, _MAX_BYTES)).decode()
            # The digest covers these very characters, so they are cut out and not parsed first.
            pairs = text.partition('"pairs": ')[2].removesuffix("}")
            if text != self._sealed(pairs):
                return []
            return [((a, b), Outcome.from_json(fields)) for a, b, fields in json.loads(pairs)]
        except (OSError, ValueError, TypeError, RecursionError):
            return []

    def write(self, entries: Iterable[Entry]) -> bool:
        """Replaces the file, and returns whether that worked. If not, the old file stays."""
        try:
            descriptor, temporary = tempfile.mkstemp(".tmp", "verified-", self._path.parent)
            try:
                with open(descriptor, "w") as file:
                    file.write(self._text(entries))
                os.replace(temporary, self._path)
            finally:
                Path(temporary).unlink(missing_ok=True)
        except OSError as error:
            log.debug("Verdicts cannot be cached: %s", error)
            return False
        with suppress(OSError):
            self._remove_old_files()
        return True

    def post_notice(self) -> bool:
        """Tells processes that only ask to read this file. It returns whether that worked."""
        try:
            notices.post(self._scope)
        except OSError as error:
            log.debug("A fault cannot be posted: %s", error)
            return False
        return True

    def shrink_to(self, entries: Iterable[Entry]) -> None:
        """For a disk with no room: overwrites the file where it lies, or else removes it."""
        try:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            with open(descriptor, "w") as file:
                file.write(self._text(entries))
                file.truncate()
        except OSError:
            with suppress(OSError):
                self._path.unlink()

    @contextmanager
    def holding(self, names: Sequence[str], settle_for_some: bool = False) -> Iterator[set[str]]:
        """Yields the names that it locked at once: all or none, unless some will do."""
        with ExitStack() as held:
            locked = set()
            # In order, so that of the callers who want the same GPUs, one gets them all.
            for name in sorted(names):
                if self._lock(name, held):
                    locked.add(name)
                elif not settle_for_some:
                    held.close()
                    locked.clear()
                    break
            yield locked

    @contextmanager
    def writing(self, deadline: Deadline) -> Iterator[bool]:
        """Waits for other writers, and yields whether they are done.

        One that stays stuck must not keep a fault off the disk.
        """
        with ExitStack() as held:
            while not (is_alone := self._lock("writing", held)) and deadline.left():
                time.sleep(0.002)
            yield is_alone

    def _lock(self, name: str, held: ExitStack) -> bool:
        return _try_lock(self._path.with_suffix(f".{_digest(name)[:12]}.lock"), held)

    def _text(self, entries: Iterable[Entry]) -> str:
        return self._sealed(json.dumps([[*pair, outcome] for pair, outcome in entries]))

    def _sealed(self, pairs: str) -> str:
        """The digest ties them to this scope, and catches damage that leaves valid JSON."""
        digest = hashlib.sha256(f'["{self._scope}", {pairs}]'.encode()).hexdigest()
        return f'{{"digest": "{digest}", "pairs": {pairs}}}'

    def _remove_old_files(self) -> None:
        """Each boot leaves some behind. Faults stand for as long as a host is up, so they stay."""
        folder = self._path.parent
        with_faults = {notice.name for notice in folder.glob("faults-*/*")}
        for path in folder.glob("verified-" + "[0-9a-f]" * 32 + ".json"):
            has_faults = path.stem.removeprefix("verified-") in with_faults
            if not has_faults and time.time() - path.stat().st_mtime > _MAX_AGE:
                for old in folder.glob(f"{path.stem}.*"):
                    old.unlink()


def _try_lock(path: Path, held: ExitStack) -> bool:
    """Takes a lock until `held` closes, and returns False at once if someone else has it.

    It is a POSIX lock: it ends with its process, a fork does not pass it on, and NFS has it. The
    package filelock would take 123 ms to import.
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
            if _is_private(descriptor) and not _lock_file(descriptor):
                return False
        held.push(attempt.pop_all())
    return True


def _lock_file(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _is_private(descriptor: int) -> bool:
    """Whether an open file is a plain one that only this user can write."""
    status = os.fstat(descriptor)
    others_can_write = bool(status.st_mode & 0o022)
    return status.st_uid == os.geteuid() and not others_can_write and stat.S_ISREG(status.st_mode)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
