"""All that this process knows about pairs: its own outcomes, and those in the cache."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress

from _torch_peer.drivers.interface import Vendor
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.evidence import notices, rules
from _torch_peer.evidence.cache import Cache, Entry, scope_of
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.support import log, settings
from _torch_peer.support.arguments import KeyPair
from _torch_peer.support.deadline import Background, Deadline

_by_scope: dict[str, "Evidence"] = {}


def evidence_for(backend: NativeBackend) -> "Evidence":
    """Returns this process's one store for a vendor's GPUs, under the driver that now runs."""
    scope = scope_of(backend.vendor, backend.driver())
    if scope not in _by_scope:
        _by_scope.setdefault(scope, Evidence(scope, backend.vendor))  # another thread may race
    return _by_scope[scope]


class Evidence:
    """Each pair's history. Outcomes are only added, in any order, and reading needs no lock.

    Each GPU has a history too, which goes by the pair of that GPU with itself.
    """

    def __init__(self, scope: str, vendor: Vendor) -> None:
        self._variables = vendor.transfer_variables
        self.scope = scope
        #: The fault that stands against each pair that has one.
        self.faults: dict[KeyPair, Outcome] = {}
        #: The fault that stands against each GPU that has one, by its key.
        self.gpu_faults: dict[str, Outcome] = {}
        #: The pairs of `faults`, and the ones that other pairs' hangs left no time for.
        self.vetoed: set[KeyPair] = set()
        self._histories: dict[KeyPair, dict[rules.HistoryKey, Outcome]] = {}
        self._gpu_histories: dict[str, dict[rules.HistoryKey, Outcome]] = {}
        #: The tests that could not run, for `spare_repeats`.
        self._untested: dict[KeyPair, Outcome] = {}
        # One for each process, as a fork would leave it held.
        self._locks: dict[int, threading.RLock] = {}
        #: The version of the cache that has been merged.
        self._loaded: object = None
        self._is_cache_blank = True
        self._slow_disk_call: Background[None] | None = None
        #: Whether this process has found or mended a fault that the cache does not show yet.
        self._has_unsaved_news = False
        self._news_saved_at = -math.inf

    def standing(self, pairs: Sequence[KeyPair], request: Request) -> dict[KeyPair, Outcome]:
        """Returns the outcomes that answer the request without a further test."""
        now = time.time()
        variables = self._settings()
        others_hang = any(self.faults.get(pair, rules.NEVER).cause is Cause.HUNG for pair in pairs)
        found = {}
        for pair in pairs:
            outcome = rules.standing(self._history(pair), request, now, others_hang)
            if not outcome and request.is_repeated:
                outcome = self._recently_untested(pair, now)
            if outcome and (outcome.rule.vetoes or outcome.settings == variables):
                found[pair] = outcome
        return found

    def faults_among(self, keys: Set[str]) -> dict[KeyPair, Outcome]:
        """Returns the faults whose GPUs are both among these."""
        return {pair: fault for pair, fault in self.faults.copy().items() if keys >= set(pair)}

    def fault_of(self, pair: KeyPair) -> Outcome | None:
        """Returns the fault that stands against a pair, be it the pair's own or either GPU's."""
        if not self.gpu_faults:
            return self.faults.get(pair)
        return rules.live_fault(self._history(pair))

    def settle(self, found: Mapping[KeyPair, Outcome]) -> dict[KeyPair, Outcome]:
        """Returns a call's last word: a test that could not run does not hide a known fault."""
        return {pair: self.fault_of(pair) or outcome for pair, outcome in found.items()}

    def spare_repeats(self, found: Mapping[KeyPair, Outcome]) -> None:
        """Keeps callers that ask again and again from repeating a test that could not run."""
        for pair, outcome in found.items():
            if outcome.is_untested and not outcome.rule.vetoes:
                found_at = outcome.found_at or time.time()
                self._untested[pair] = outcome._replace(
                    found_at=found_at, settings=self._settings()
                )

    def _recently_untested(self, pair: KeyPair, now: float) -> Outcome | None:
        attempt = self._untested.get(pair, rules.NEVER)
        return attempt if attempt.found_at > now - rules.TEN_MINUTES else None

    def record(self, outcomes: Mapping[KeyPair, Outcome]) -> dict[KeyPair, Outcome]:
        """Adds what this process has just found, and returns it with its time."""
        dated = {}
        for pair, outcome in outcomes.items():
            found_at = time.time()
            for earlier in self._history(pair).values():  # in case the clock was set back
                found_at = max(found_at, earlier.found_at + 1e-3)
            dated[pair] = outcome._replace(found_at=found_at, settings=self._settings())

        faulty_before = {pair for pair in dated if pair in self.faults}
        gpus_before = set(self.gpu_faults)
        self.merge(dated.items())
        faulty_after = {pair for pair in dated if pair in self.faults}
        if faulty_before != faulty_after or gpus_before != set(self.gpu_faults):
            self._has_unsaved_news = True
        return dated

    def merge(self, entries: Iterable[Entry]) -> None:
        """Adds outcomes that already have their times, and tells the listeners of any news."""
        changed: set[KeyPair] = set()
        has_pass = False
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            for pair, outcome in entries:
                if not outcome.rule.is_shared:
                    continue
                if of_gpu := rules.about_one_gpu(pair, outcome):
                    self._add_to_gpu(*of_gpu)
                accessor, owner = pair
                if accessor != owner and _add(self._histories.setdefault(pair, {}), outcome):
                    changed.add(pair)
                    has_pass = has_pass or outcome.cause is Cause.PASSED
            self._note_vetoes(changed)
        if has_pass:
            for listener in notices.pass_listeners:
                listener()

    def _add_to_gpu(self, key: str, outcome: Outcome) -> None:
        history = self._gpu_histories.setdefault(key, {})
        if not _add(history, outcome):
            return
        if fault := rules.live_fault(history):
            self.gpu_faults[key] = fault
        else:
            self.gpu_faults.pop(key, None)

    def load(self, deadline: Deadline) -> bool:
        """Merges in what other processes have cached, and returns whether the disk answered."""
        return self._on_disk(self.load_however_slow, deadline)

    def load_however_slow(self) -> None:
        """As `load`, for a thread that nobody waits for."""
        self._load(Cache(self.scope))

    def save(self, deadline: Deadline) -> None:
        """Writes all that is known to the cache, if the disk answers in time."""
        self._on_disk(lambda: self._save(Cache(self.scope)), deadline)

    def has_lost_faults(self) -> bool:
        """Whether a fault was cached, and cannot be read back. It goes by the last load.

        It waits for as long as the disk does, and raises OSError.
        """
        if notices.posted_at(notices.of_loss(self.scope)) is not None:
            return True
        posted_at = notices.posted_at(self.scope)
        if posted_at is None or not self._is_cache_blank:
            return False
        # A notice comes just before its file does.
        return self._loaded is not None or abs(time.time() - posted_at) > notices.DISK_SECONDS

    def spread_news(self, deadline: Deadline) -> None:
        """Ends a test: whoever hears its result, and then asks in a running job, gets the same."""
        if self._has_unsaved_news and self._has_faults():
            folder = settings.cache_folder()
            log.warn_once(
                f"cache in {folder}",
                f"a fault was found, and other processes will not know of it, as {folder!r} cannot "
                "be written: set TORCH_PEER_CACHE_DIR to a folder that can",
            )
        seen_by_all = self._news_saved_at + 2 * notices.WATCH_SECONDS
        pause = deadline.with_reserve(0.2).at_most(seen_by_all - time.monotonic())
        time.sleep(pause.left())

    def _settings(self) -> str:
        """The variables in force that change how a transfer is made."""
        given = [name for name in self._variables if name in os.environ]
        return " ".join(f"{name}={os.environ[name]}" for name in given)

    def _history(self, pair: KeyPair) -> rules.History:
        """A pair's history includes the faults that stand against its GPUs."""
        accessor, owner = pair
        if accessor == owner:
            return self._gpu_histories.get(accessor, {}).copy()
        history = self._histories.get(pair, {}).copy()
        if self.gpu_faults:
            for key in pair:
                if fault := self.gpu_faults.get(key):
                    _add(history, fault)
        return history

    def _has_faults(self) -> bool:
        return bool(self.faults or self.gpu_faults)

    def _fault_entries(self) -> list[Entry]:
        entries = list(self.faults.copy().items())
        entries += [((key, key), fault) for key, fault in self.gpu_faults.copy().items()]
        return entries

    def _entries(self) -> list[Entry]:
        entries: list[Entry] = []
        for pair, history in self._histories.copy().items():
            entries += [(pair, outcome) for outcome in set(history.copy().values())]
        for key, history in self._gpu_histories.copy().items():
            for outcome in set(history.copy().values()):
                if outcome.gpu == key:  # the rest are passes of pairs, which are there already
                    entries.append(((key, key), outcome))
        return entries

    def _note_vetoes(self, pairs: Iterable[KeyPair]) -> None:
        for pair in pairs:
            history = self._histories[pair]
            if fault := rules.live_fault(history):
                self.faults[pair] = fault
            else:
                self.faults.pop(pair, None)
            if rules.may_veto(history):
                self.vetoed.add(pair)
            else:
                self.vetoed.discard(pair)
        vetoes = frozenset((pair, pair in self.faults) for pair in self.vetoed.copy())
        notices.note_vetoes(self.scope, vetoes.union(self.gpu_faults.copy()))

    def _on_disk(self, action: Callable[[], None], deadline: Deadline) -> bool:
        """Runs an action, unless the disk is stuck. Returns whether it finished."""
        if self._slow_disk_call and self._slow_disk_call.is_running():
            return False
        call = Background(action)
        limit = deadline.at_most(notices.DISK_SECONDS)
        if not call.ends_by(limit):
            self._slow_disk_call = call
            return False
        call.result(limit)
        return True

    def _load(self, cache: Cache) -> None:
        version = cache.version()
        if version != self._loaded:
            entries = cache.read()
            self.merge(entries)
            self._loaded = version
            self._is_cache_blank = not entries

    def _save(self, cache: Cache) -> None:
        with cache.writing(Deadline(1.0)):
            self._load(cache)
            entries = self._entries()
            with suppress(OSError):
                if self.has_lost_faults():  # which a new file would hide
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
            if self._has_unsaved_news and is_posted:
                self._has_unsaved_news = False
                self._news_saved_at = time.monotonic()


def _add(history: dict[rules.HistoryKey, Outcome], outcome: Outcome) -> bool:
    """Returns whether the outcome is newer than what the history holds."""
    is_new = False
    for key in rules.history_keys(outcome):
        if outcome.found_at > history.get(key, rules.NEVER).found_at:
            history[key] = outcome
            is_new = True
    return is_new
