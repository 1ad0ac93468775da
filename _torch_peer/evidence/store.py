"""All that this process knows about pairs: its own outcomes, and those in the cache."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from _torch_peer.drivers.interface.vendor import Vendor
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
    """Each pair's history. Outcomes are only added, in any order, and reading needs no lock."""

    def __init__(self, scope: str, vendor: Vendor) -> None:
        self._variables = vendor.transfers.variables
        self.scope = scope
        #: The fault that stands against each pair that has one.
        self.faults: dict[KeyPair, Outcome] = {}
        #: Those pairs, and the ones that other pairs' hangs left no time for.
        self.vetoed: set[KeyPair] = set()
        self._histories: dict[KeyPair, dict[rules.HistoryKey, Outcome]] = {}
        #: The tests that could not run, for `spare_repeats`.
        self._untested: dict[KeyPair, Outcome] = {}
        # One for each process, as a fork would leave it held.
        self._locks: dict[int, threading.RLock] = {}
        #: The version of the cache that has been merged.
        self._loaded: object = None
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

    def settle(self, found: Mapping[KeyPair, Outcome]) -> dict[KeyPair, Outcome]:
        """Returns a call's last word: a test that could not run does not hide a known fault."""
        return {pair: self.faults.get(pair, outcome) for pair, outcome in found.items()}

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
        self.merge(dated.items())
        faulty_after = {pair for pair in dated if pair in self.faults}
        if faulty_before != faulty_after:
            self._has_unsaved_news = True
        return dated

    def merge(self, entries: Iterable[Entry]) -> None:
        """Adds outcomes that already have their times, and tells the listeners of any news."""
        changed: set[KeyPair] = set()
        has_pass = False
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            for pair, outcome in entries:
                if outcome.rule.is_shared and self._add(pair, outcome):
                    changed.add(pair)
                    has_pass = has_pass or outcome.cause is Cause.PASSED
            self._note_vetoes(changed)
        if has_pass:
            for listener in notices.pass_listeners:
                listener()

    def _add(self, pair: KeyPair, outcome: Outcome) -> bool:
        """Returns whether it is newer than what the history holds."""
        history = self._histories.setdefault(pair, {})
        is_new = False
        for key in rules.history_keys(outcome):
            if outcome.found_at > history.get(key, rules.NEVER).found_at:
                history[key] = outcome
                is_new = True
        return is_new

    def load(self, deadline: Deadline) -> bool:
        """Merges in what other processes have cached, and returns whether the disk answered."""
        return self._on_disk(self.load_however_slow, deadline)

    def load_however_slow(self) -> None:
        """As `load`, for a thread that nobody waits for."""
        self._load(Cache(self.scope))

    def save(self, deadline: Deadline) -> None:
        """Writes all that is known to the cache, if the disk answers in time."""
        self._on_disk(lambda: self._save(Cache(self.scope)), deadline)

    def spread_news(self, deadline: Deadline) -> None:
        """Ends a test: whoever hears its result, and then asks in a running job, gets the same."""
        if self._has_unsaved_news and self.faults:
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
        return self._histories.get(pair, {}).copy()

    def _note_vetoes(self, pairs: Iterable[KeyPair]) -> None:
        for pair in pairs:
            history = self._history(pair)
            if fault := rules.live_fault(history):
                self.faults[pair] = fault
            else:
                self.faults.pop(pair, None)
            if rules.may_veto(history):
                self.vetoed.add(pair)
            else:
                self.vetoed.discard(pair)
        vetoes = frozenset((pair, pair in self.faults) for pair in self.vetoed.copy())
        notices.note_vetoes(self.scope, vetoes)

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
            self.merge(cache.read())
            self._loaded = version

    def _save(self, cache: Cache) -> None:
        with cache.writing(Deadline(1.0)):
            self._load(cache)
            entries: list[Entry] = []
            for pair in self._histories.copy():
                distinct = set(self._history(pair).values())
                entries += [(pair, outcome) for outcome in distinct]

            # The notice comes first, so that no crash leaves a fault that nobody looks for.
            is_posted = not self.faults or cache.post_notice()
            if not cache.write(entries):
                if self.vetoed:  # others must not find an old pass for a pair that has since failed
                    cache.shrink_to(self.faults.copy().items())
                return

            self._loaded = cache.version()
            if not self.faults:
                notices.withdraw(self.scope)
            if self._has_unsaved_news and is_posted:
                self._has_unsaved_news = False
                self._news_saved_at = time.monotonic()
