"""Outcomes on disk, by GPU key. Any trouble with the disk is a miss, never an error."""

import hashlib
import json
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from _torch_peer.drivers.interface import Vendor
from _torch_peer.evidence import notices
from _torch_peer.evidence.rules import Outcome
from _torch_peer.support import host, locks, log, settings
from _torch_peer.support.arguments import KeyPair
from _torch_peer.support.deadline import Background, Deadline

#: Raise it whenever the checks or the file change, so that older results are ignored.
TEST_VERSION = 4

Entry = tuple[KeyPair, Outcome]

_MAX_BYTES = 32 << 20
_MAX_AGE = 90 * 24 * 3600
# With no boot id, nothing says when results go stale: they serve this process alone.
_NO_BOOT_ID = os.urandom(16).hex()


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
                if not locks.is_private(descriptor):
                    return []
                text = file.read(_MAX_BYTES).decode()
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
        return locks.try_lock(self._path.with_suffix(f".{_digest(name)[:12]}.lock"), held)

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


class Disk:
    """Bounds every wait for the cache's disk. While a call is late, no other starts."""

    def __init__(self) -> None:
        self._late_call: Background[None] | None = None
        self._awaited_call: Background[None] | None = None

    def run(
        self, action: Callable[[], None], deadline: Deadline, most: float = notices.DISK_SECONDS
    ) -> bool:
        """Runs an action, unless the disk is stuck. Returns whether it finished."""
        if self._is_stuck():
            return False
        call = Background(action)
        limit = deadline.at_most(most)
        if not call.ends_by(limit):
            self._late_call = call
            return False
        call.result(limit)
        return True

    def catches_up_by(self, deadline: Deadline) -> bool:
        """Whether a call was late, and has now ended. It waits only once for each."""
        call = self._late_call
        if call is None or call is self._awaited_call:
            return False
        self._awaited_call = call
        return call.ends_by(deadline)

    @contextmanager
    def holding(
        self, cache: Cache, names: Sequence[str], deadline: Deadline, settle_for_some: bool = False
    ) -> Iterator[set[str]]:
        """As `Cache.holding`. A disk that does not answer has no locks, so all count as held."""
        if self._is_stuck():
            yield set(names)
            return
        held: set[str] = set()
        has_answered = threading.Event()
        may_release = threading.Event()

        def hold() -> None:
            with cache.holding(names, settle_for_some) as locked:
                held.update(locked)
                has_answered.set()
                may_release.wait()

        holder = Background(hold)
        try:
            if has_answered.wait(deadline.at_most(notices.DISK_SECONDS).left()):
                yield held
            else:
                may_release.set()
                self._late_call = holder
                yield set(names) if deadline.left() else set()
        finally:
            may_release.set()
            if holder is not self._late_call:
                holder.ends_by(deadline.at_most(notices.DISK_SECONDS))

    def _is_stuck(self) -> bool:
        return self._late_call is not None and self._late_call.is_running()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
