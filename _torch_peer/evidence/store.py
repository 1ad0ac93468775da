"""All that this process knows about pairs: its own outcomes, and those in the cache."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

from _torch_peer.drivers.native import NativeBackend
from _torch_peer.evidence import notices
from _torch_peer.evidence.cache import Cache, scope_of
from _torch_peer.evidence.histories import Histories
from _torch_peer.support import log, settings
from _torch_peer.support.deadline import Background, Deadline

#: The longest wait for a slow disk, at the end of a test that has found or mended a fault.
_SECONDS_TO_SAVE_NEWS = 15.0
#: The longest wait for another process that is writing the cache.
_SECONDS_FOR_A_WRITER = 1.0

_by_scope: dict[str, "Evidence"] = {}


def evidence_for(backend: NativeBackend) -> "Evidence":
    """Returns this process's one store for a vendor's GPUs, under the driver that now runs."""
    scope = scope_of(backend.vendor, backend.driver())
    if scope not in _by_scope:
        _by_scope.setdefault(scope, Evidence(scope, backend))  # another thread may race
    return _by_scope[scope]


class Evidence(Histories):
    """The histories, with their loading from the cache and their saving to it."""

    def __init__(self, scope: str, backend: NativeBackend) -> None:
        super().__init__(scope, backend)
        #: The version of the cache that has been merged.
        self._loaded: object = None
        self._is_cache_blank = True
        self._disk = _Disk()
        #: How much of `_news_found` the cache shows, and since when.
        self._news_saved = 0
        self._news_saved_at = -math.inf

    def load(self, deadline: Deadline) -> bool:
        """Merges in what other processes have cached, and returns whether the disk answered."""
        return self._disk.run(self.load_however_slow, deadline)

    def load_however_slow(self) -> None:
        """As `load`, for a thread that nobody waits for."""
        self._load(Cache(self.scope))

    def save(self, deadline: Deadline) -> None:
        """Writes all that is known to the cache, if the disk answers in time."""
        self._disk.run(lambda: self._save(Cache(self.scope)), deadline)

    def holding(
        self, names: Sequence[str], deadline: Deadline, settle_for_some: bool = False
    ) -> AbstractContextManager[set[str]]:
        """Takes locks that other processes heed, as `_Disk.holding` describes."""
        return self._disk.holding(Cache(self.scope), names, deadline, settle_for_some)

    def has_lost_faults(self) -> bool:
        """Whether a fault was cached, and cannot be read back. It goes by the last load.

        It waits for as long as the disk does, and raises OSError.
        """
        if notices.is_posted(notices.of_loss(self.scope)):
            return True
        if not self._has_notice_alone():
            return False
        # A notice comes just before its file does, so a writer may be between the two.
        cache = Cache(self.scope)
        with cache.writing(Deadline(_SECONDS_FOR_A_WRITER)):
            self._load(cache)
            return self._has_notice_alone()

    def _has_notice_alone(self) -> bool:
        return self._is_cache_blank and notices.is_posted(self.scope)

    def spread_news(self, deadline: Deadline) -> None:
        """Ends a test: whoever hears its result, and then asks in a running job, gets the same."""
        if self._has_unsaved_news():
            self._save_patiently(deadline)
        if self._has_unsaved_news() and self._has_faults():
            folder = settings.cache_folder()
            why = "does not answer" if self._disk.is_stuck() else "cannot be written"
            log.warn_once(
                f"cache in {folder}",
                f"a fault was found, and other processes will not know of it, as {folder!r} "
                f"{why}: set TORCH_PEER_CACHE_DIR to a local folder of this user's",
            )
        seen_by_all = self._news_saved_at + 2 * notices.WATCH_SECONDS
        pause = deadline.with_reserve(0.2).at_most(seen_by_all - time.monotonic())
        if seconds := pause.left():
            time.sleep(seconds)

    def _save_patiently(self, deadline: Deadline) -> None:
        """Gives a disk that has been slow longer than usual."""
        limit = deadline.share(1 / 2).at_most(_SECONDS_TO_SAVE_NEWS)
        if self._disk.catches_up_by(limit) and self._has_unsaved_news():
            self._disk.run(lambda: self._save(Cache(self.scope)), limit, _SECONDS_TO_SAVE_NEWS)

    def _has_unsaved_news(self) -> bool:
        return self._news_found > self._news_saved

    def _load(self, cache: Cache) -> None:
        version = cache.version()
        if version != self._loaded:
            entries = cache.read()
            self.merge(entries)
            self._loaded = version
            self._is_cache_blank = not entries

    def _save(self, cache: Cache) -> None:
        with cache.writing(Deadline(_SECONDS_FOR_A_WRITER)) as is_alone:
            self._load(cache)
            news = self._news_found  # more may come while a slow disk writes
            entries = self._entries()
            with suppress(OSError):
                may_be_on_its_way = not is_alone and self._loaded is None
                if self._has_notice_alone() and not may_be_on_its_way:  # a new file would hide that
                    notices.post(notices.of_loss(self.scope))

            # The notice comes first, so that no crash leaves a fault that nobody looks for.
            is_posted = not self._has_faults() or cache.post_notice()
            if not cache.write(entries):
                # Others must not find an old pass for a pair that has since failed.
                if self.vetoed or self.gpu_faults:
                    cache.shrink_to(self._fault_entries())
                return

            self._loaded = cache.version()
            self._is_cache_blank = not entries
            if not self._has_faults():
                notices.withdraw(self.scope)
            if news > self._news_saved and is_posted:
                self._news_saved = news
                self._news_saved_at = time.monotonic()


class _Disk:
    """Bounds every wait for the cache's disk. While a call is late, no other starts."""

    def __init__(self) -> None:
        self._late_call: Background[None] | None = None
        self._awaited_call: Background[None] | None = None

    def run(
        self, action: Callable[[], None], deadline: Deadline, most: float = notices.DISK_SECONDS
    ) -> bool:
        """Runs an action, unless the disk is stuck. Returns whether it finished."""
        if self.is_stuck():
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
        if self.is_stuck():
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

    def is_stuck(self) -> bool:
        """Whether a late call has still not ended."""
        return self._late_call is not None and self._late_call.is_running()
