"""All that this process knows about pairs: its own findings, and those in the cache."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from ..deadline import Background, Deadline
from ..native import NativeBackend
from ..vendor import Vendor
from . import rules
from .cache import Cache, Entry, KeyPair, scope_of
from .rules import Cause, Finding, Request

# A disk that takes longer, as a lost file server does, is done without.
_DISK_SECONDS = 2.0

#: Each is called when `fingerprint()` changes.
listeners: set[Callable[[], None]] = set()

_by_scope: dict[str, "Evidence"] = {}


def evidence_for(backend: NativeBackend) -> "Evidence":
    scope = scope_of(backend.vendor, backend.driver())
    return _by_scope.get(scope) or _by_scope.setdefault(scope, Evidence(scope, backend.vendor))


def fingerprint() -> str:
    """The same for as long as the same pairs are vetoed."""
    vetoed = (pair for evidence in list(_by_scope.values()) for pair in evidence.vetoed.copy())
    return str(hash(frozenset(vetoed)))


class Evidence:
    """It has no lock, which a fork could leave held: findings are only added, in any order."""

    def __init__(self, scope: str, vendor: Vendor) -> None:
        self._variables = vendor.transfer_variables
        self.scope = scope
        self.vetoed: set[KeyPair] = set()
        self._histories: dict[KeyPair, dict[rules.Slot, Finding]] = {}
        self._untested: dict[KeyPair, Finding] = {}
        self._loaded: object = None
        self._slow_disk_call: Background[None] | None = None

    def standing(self, pairs: Sequence[KeyPair], request: Request) -> dict[KeyPair, Finding]:
        """The findings that answer the request without a further test."""
        now = time.time()
        histories = {pair: self._history(pair) for pair in pairs}
        faults = (rules.live_fault(history, now) for history in histories.values())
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

    def faults_among(self, keys: Set[str], deadline: Deadline) -> dict[KeyPair, Finding]:
        vetoed = [pair for pair in self.vetoed.copy() if keys >= set(pair)]
        found = self.standing(vetoed, Request.within(deadline))
        return {pair: finding for pair, finding in found.items() if finding.is_fault}

    def settle(self, found: Mapping[KeyPair, Finding]) -> dict[KeyPair, Finding]:
        """A call's last word: a test that could not run does not hide a known fault."""
        now = time.time()
        final = {p: rules.live_fault(self._history(p), now) or f for p, f in found.items()}
        self._note_vetoes(final)
        return final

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
        self.merge(dated.items())
        return dated

    def merge(self, entries: Iterable[Entry]) -> None:
        changed = []
        for pair, finding in entries:
            if finding.rule.is_shared:
                history = self._histories.setdefault(pair, {})
                for slot in rules.slots_of(finding):
                    if finding.found_at > history.get(slot, rules.OUT_OF_TIME).found_at:
                        history[slot] = finding
                        changed.append(pair)
        self._note_vetoes(changed)

    def load(self, deadline: Deadline) -> bool:
        """Whether the disk answered."""
        return self._on_disk(lambda: self._load(Cache(self.scope)), deadline)

    def save(self, deadline: Deadline) -> None:
        self._on_disk(lambda: self._save(Cache(self.scope)), deadline)

    def _settings(self) -> str:
        return " ".join(
            f"{name}={os.environ[name]}" for name in self._variables if name in os.environ
        )

    def _history(self, pair: KeyPair) -> rules.History:
        return self._histories.get(pair, {}).copy()

    def _note_vetoes(self, pairs: Iterable[KeyPair]) -> None:
        now, before = time.time(), self.vetoed.copy()
        for pair in pairs:
            vetoed = rules.may_veto(self._history(pair), now)
            (self.vetoed.add if vetoed else self.vetoed.discard)(pair)
        if self.vetoed != before:
            for listener in listeners.copy():
                listener()

    def _on_disk(self, action: Callable[[], None], deadline: Deadline) -> bool:
        if self._slow_disk_call and self._slow_disk_call.is_running():
            return False
        call, limit = Background(action), deadline.at_most(_DISK_SECONDS)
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
            if cache.write(entries):
                self._loaded = cache.version()
            elif self.vetoed:
                # Other processes must not find an old pass for a pair that has since failed.
                now = time.time()
                faults = {pair: rules.live_fault(h, now) for pair, h in histories.items()}
                cache.shrink_to((pair, fault) for pair, fault in faults.items() if fault)
