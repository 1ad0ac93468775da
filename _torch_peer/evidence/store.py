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
    scope = scope_of(backend.vendor, backend.driver())
    return _by_scope.get(scope) or _by_scope.setdefault(scope, Evidence(scope, backend.vendor))


class Evidence:
    """Outcomes are only added, in any order, and may be read without the lock."""

    def __init__(self, scope: str, vendor: Vendor) -> None:
        self._variables = vendor.transfers.variables
        self.scope = scope
        #: The fault that stands against each pair that has one.
        self.faults: dict[KeyPair, Outcome] = {}
        #: Those pairs, and the ones that other pairs' hangs left no time for.
        self.vetoed: set[KeyPair] = set()
        self._histories: dict[KeyPair, dict[rules.HistoryKey, Outcome]] = {}
        self._untested: dict[KeyPair, Outcome] = {}
        # One for each process, as a fork would leave it held.
        self._locks: dict[int, threading.RLock] = {}
        self._loaded: object = None
        self._slow_disk_call: Background[None] | None = None
        #: Whether this process has found or mended a fault that the cache does not show yet.
        self._has_unsaved_news = False
        self._news_saved_at = -math.inf

    def standing(self, pairs: Sequence[KeyPair], request: Request) -> dict[KeyPair, Outcome]:
        """The outcomes that answer the request without a further test."""
        now = time.time()
        histories = {pair: self._history(pair) for pair in pairs}
        faults = (rules.live_fault(history) for history in histories.values())
        others_hang = any(fault and fault.cause is Cause.HUNG for fault in faults)
        found, settings = {}, self._settings()
        for pair, history in histories.items():
            outcome = rules.standing(history, request, now, others_hang)
            earlier = self._untested.get(pair) if request.is_repeated else None
            if not outcome and earlier and earlier.found_at > now - rules.TEN_MINUTES:
                outcome = earlier
            if outcome and (outcome.rule.vetoes or outcome.settings == settings):
                found[pair] = outcome
        return found

    def faults_among(self, keys: Set[str]) -> dict[KeyPair, Outcome]:
        return {pair: fault for pair, fault in self.faults.copy().items() if keys >= set(pair)}

    def settle(self, found: Mapping[KeyPair, Outcome]) -> dict[KeyPair, Outcome]:
        """A call's last word: a test that could not run does not hide a known fault."""
        return {pair: self.faults.get(pair, outcome) for pair, outcome in found.items()}

    def spare_repeats(self, found: Mapping[KeyPair, Outcome]) -> None:
        """Keeps callers that ask again and again from repeating a test that could not run."""
        for pair, outcome in found.items():
            if outcome.is_untested and not outcome.rule.vetoes:
                self._untested[pair] = outcome._replace(
                    found_at=outcome.found_at or time.time(), settings=self._settings()
                )

    def record(self, outcomes: Mapping[KeyPair, Outcome]) -> dict[KeyPair, Outcome]:
        """Adds what has just been found, and returns it with its time."""
        dated = {}
        for pair, outcome in outcomes.items():
            # Later than all that is known, even if the clock was set back.
            known = [earlier.found_at + 1e-3 for earlier in self._history(pair).values()]
            dated[pair] = outcome._replace(
                found_at=max([time.time(), *known]), settings=self._settings()
            )
        before = {pair: pair in self.faults for pair in dated}
        self.merge(dated.items())
        if any(was_faulty != (pair in self.faults) for pair, was_faulty in before.items()):
            self._has_unsaved_news = True
        return dated

    def merge(self, entries: Iterable[Entry]) -> None:
        changed: dict[KeyPair, None] = {}
        has_pass = False
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            for pair, outcome in entries:
                if not outcome.rule.is_shared:
                    continue
                history = self._histories.setdefault(pair, {})
                for key in rules.history_keys(outcome):
                    if outcome.found_at > history.get(key, rules.NEVER).found_at:
                        history[key] = outcome
                        changed[pair] = None
                        has_pass = has_pass or outcome.cause is Cause.PASSED
            self._note_vetoes(changed)
        for listener in notices.pass_listeners if has_pass else ():
            listener()

    def load(self, deadline: Deadline) -> bool:
        """Whether the disk answered."""
        return self._on_disk(self.load_however_slow, deadline)

    def load_however_slow(self) -> None:
        self._load(Cache(self.scope))

    def save(self, deadline: Deadline) -> None:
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
        time.sleep(deadline.with_reserve(0.2).at_most(seen_by_all - time.monotonic()).left())

    def _settings(self) -> str:
        return " ".join(
            f"{name}={os.environ[name]}" for name in self._variables if name in os.environ
        )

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
        if self._slow_disk_call and self._slow_disk_call.is_running():
            return False
        call, limit = Background(action), deadline.at_most(notices.DISK_SECONDS)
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
            histories = {pair: self._history(pair) for pair in self._histories.copy()}
            entries = [
                (pair, f) for pair, history in histories.items() for f in {*history.values()}
            ]
            # The notice comes first, so that no crash leaves a fault that nobody looks for.
            is_posted = not self.faults or cache.post_notice()
            if cache.write(entries):
                self._loaded = cache.version()
                if not self.faults:
                    notices.withdraw(self.scope)
                if self._has_unsaved_news and is_posted:
                    self._has_unsaved_news, self._news_saved_at = False, time.monotonic()
            elif self.vetoed:
                # Other processes must not find an old pass for a pair that has since failed.
                cache.shrink_to(self.faults.copy().items())
