"""All that this process knows about pairs: its own findings, and those in the cache."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from .. import log, notices
from ..deadline import Background, Deadline
from ..native import NativeBackend
from ..vendor import Vendor
from . import rules
from .cache import Cache, Entry, KeyPair, scope_of
from .rules import Cause, Finding, Request

_by_scope: dict[str, "Evidence"] = {}


def evidence_for(backend: NativeBackend) -> "Evidence":
    scope = scope_of(backend.vendor, backend.driver())
    return _by_scope.get(scope) or _by_scope.setdefault(scope, Evidence(scope, backend.vendor))


class Evidence:
    """Findings are only added, in any order, and may be read without the lock."""

    def __init__(self, scope: str, vendor: Vendor) -> None:
        self._variables = vendor.transfer_variables
        self.scope = scope
        #: The fault that stands against each pair that has one.
        self.faults: dict[KeyPair, Finding] = {}
        #: Those pairs, and the ones that other pairs' hangs left no time for.
        self.vetoed: set[KeyPair] = set()
        self._histories: dict[KeyPair, dict[rules.Slot, Finding]] = {}
        self._untested: dict[KeyPair, Finding] = {}
        # One for each process, as a fork would leave it held.
        self._locks: dict[int, threading.RLock] = {}
        self._loaded: object = None
        self._slow_disk_call: Background[None] | None = None
        #: Whether this process has found or mended a fault that the cache does not show yet.
        self._has_unsaved_news = False
        self._news_saved_at = -math.inf

    def standing(self, pairs: Sequence[KeyPair], request: Request) -> dict[KeyPair, Finding]:
        """The findings that answer the request without a further test."""
        now = time.time()
        histories = {pair: self._history(pair) for pair in pairs}
        faults = (rules.live_fault(history) for history in histories.values())
        others_hang = any(fault and fault.cause is Cause.HUNG for fault in faults)
        found, settings = {}, self._settings()
        for pair, history in histories.items():
            finding = rules.standing(history, request, now, others_hang)
            earlier = self._untested.get(pair) if request.is_repeated else None
            if not finding and earlier and earlier.found_at > now - rules.TEN_MINUTES:
                finding = earlier
            if finding and (finding.rule.vetoes or finding.settings == settings):
                found[pair] = finding
        return found

    def faults_among(self, keys: Set[str]) -> dict[KeyPair, Finding]:
        return {pair: fault for pair, fault in self.faults.copy().items() if keys >= set(pair)}

    def settle(self, found: Mapping[KeyPair, Finding]) -> dict[KeyPair, Finding]:
        """A call's last word: a test that could not run does not hide a known fault."""
        return {pair: self.faults.get(pair, finding) for pair, finding in found.items()}

    def spare_repeats(self, found: Mapping[KeyPair, Finding]) -> None:
        """Keeps callers that ask again and again from repeating a test that could not run."""
        for pair, finding in found.items():
            if finding.is_untested and not finding.rule.vetoes:
                self._untested[pair] = finding._replace(
                    found_at=finding.found_at or time.time(), settings=self._settings()
                )

    def record(self, findings: Mapping[KeyPair, Finding]) -> dict[KeyPair, Finding]:
        """Adds what has just been found, and returns it with its time."""
        dated = {}
        for pair, finding in findings.items():
            # Later than all that is known, even if the clock was set back.
            known = [earlier.found_at + 1e-3 for earlier in self._history(pair).values()]
            dated[pair] = finding._replace(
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
            for pair, finding in entries:
                if not finding.rule.is_shared:
                    continue
                history = self._histories.setdefault(pair, {})
                for slot in rules.slots_of(finding):
                    if finding.found_at > history.get(slot, rules.OUT_OF_TIME).found_at:
                        history[slot] = finding
                        changed[pair] = None
                        has_pass = has_pass or finding.cause is Cause.PASSED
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
            folder = notices.cache_folder()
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
