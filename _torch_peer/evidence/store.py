"""All that this process knows about pairs: its own outcomes, and those in the cache."""

import math
import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, suppress

from _torch_peer.drivers.native import NativeBackend
from _torch_peer.evidence import notices, rules
from _torch_peer.evidence.cache import Cache, Disk, Entry, scope_of
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.support import log, settings
from _torch_peer.support.arguments import KeyPair
from _torch_peer.support.deadline import Deadline
from _torch_peer.support.fork import unforkable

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


class Evidence:
    """Each pair's history. Outcomes are only added, in any order, and reading needs no lock.

    Each GPU has a history too, which goes by the pair of that GPU with itself.
    """

    def __init__(self, scope: str, backend: NativeBackend) -> None:
        self._vendor = backend.vendor
        #: The keys of this process's devices, if another's may overlap them.
        self._visible: set[str] = set()
        if backend.vendor.has_overlapping_devices:
            self._visible = {backend.key(index) or "" for index in range(backend.device_count())}
        self.scope = scope
        #: The fault that stands against each pair that has one.
        self.faults: dict[KeyPair, Outcome] = {}
        #: The fault that stands against each GPU that has one, by its key.
        self.gpu_faults: dict[str, Outcome] = {}
        #: Those that come from the same hardware under other keys, and that no test in this process
        #: can end: one of a whole card, for one, may miss the faulty tile.
        self.inherited: dict[KeyPair, Outcome] = {}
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
        self._disk = Disk()
        #: How often this process has found or mended faults, and how many of those the cache shows.
        self._news_found = 0
        self._news_saved = 0
        self._news_saved_at = -math.inf

    def standing(self, pairs: Sequence[KeyPair], request: Request) -> dict[KeyPair, Outcome]:
        """Returns the outcomes that answer the request without a further test."""
        now = time.time()
        variables = self._settings()
        others_hang = any(self.faults.get(pair, rules.NEVER).cause is Cause.HUNG for pair in pairs)
        found = {}
        for pair in pairs:
            outcome = self._inherited_by(pair)
            if not outcome:
                outcome = rules.standing(self._history(pair), request, now, others_hang)
            if not outcome and request.is_repeated:
                outcome = self._recently_untested(pair, now)
            if outcome and (outcome.rule.vetoes or outcome.settings == variables):
                found[pair] = outcome
        return found

    def faults_among(self, keys: Set[str]) -> dict[KeyPair, Outcome]:
        """Returns the faults whose GPUs are both among these."""
        return {pair: fault for pair, fault in self.against_pairs().items() if keys >= set(pair)}

    def fault_of(self, pair: KeyPair) -> Outcome | None:
        """Returns the fault that stands against a pair, be it the pair's own or either GPU's."""
        own = rules.live_fault(self._history(pair)) if self.gpu_faults else self.faults.get(pair)
        return own or self._inherited_by(pair)

    def against_pairs(self) -> dict[KeyPair, Outcome]:
        """Returns `faults`, with those that pairs inherit."""
        inherited = {(a, b): fault for (a, b), fault in self.inherited.items() if a != b}
        return inherited | self.faults

    def against_gpus(self) -> dict[str, Outcome]:
        """Returns `gpu_faults`, with those that GPUs inherit."""
        inherited = {a: fault for (a, b), fault in self.inherited.items() if a == b}
        return inherited | self.gpu_faults

    def _inherited_by(self, pair: KeyPair) -> Outcome | None:
        inherited = self.inherited
        if not inherited:
            return None
        a, b = pair
        return inherited.get(pair) or inherited.get((a, a)) or inherited.get((b, b))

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
            self._news_found += 1
        return dated

    def merge(self, entries: Iterable[Entry]) -> None:
        """Adds outcomes that already have their times, and tells the listeners of any news."""
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            has_pass = self._add_all(entries)
            if self._visible:
                self._carry_over_faults()
            vetoes = frozenset((pair, pair in self.faults) for pair in self.vetoed.copy())
            notices.note_vetoes(self.scope, vetoes.union(self.gpu_faults.copy()))
        if has_pass:
            for listener in notices.pass_listeners:
                listener()

    def _add_all(self, entries: Iterable[Entry]) -> bool:
        """Returns whether any pair has a newer pass."""
        changed: set[KeyPair] = set()
        has_pass = False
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
        return has_pass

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
        """Takes locks that other processes heed, as `Disk.holding` describes."""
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
            log.warn_once(
                f"cache in {folder}",
                f"a fault was found, and other processes will not know of it, as {folder!r} cannot "
                "be written: set TORCH_PEER_CACHE_DIR to a folder that can",
            )
        seen_by_all = self._news_saved_at + 2 * notices.WATCH_SECONDS
        pause = deadline.with_reserve(0.2).at_most(seen_by_all - time.monotonic())
        time.sleep(pause.left())

    def _save_patiently(self, deadline: Deadline) -> None:
        """Gives a disk that has been slow longer than usual."""
        limit = deadline.at_most(min(_SECONDS_TO_SAVE_NEWS, deadline.left() / 2))
        if self._disk.catches_up_by(limit) and self._has_unsaved_news():
            self._disk.run(lambda: self._save(Cache(self.scope)), limit, _SECONDS_TO_SAVE_NEWS)

    def _settings(self) -> str:
        """The variables in force that change how a transfer is made."""
        given = [name for name in self._vendor.transfer_variables if name in os.environ]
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

    def _has_unsaved_news(self) -> bool:
        return self._news_found > self._news_saved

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

    def _carry_over_faults(self) -> None:
        with unforkable("an import"):  # most vendors never need it
            from _torch_peer.evidence import overlap
        naming = self._vendor.naming
        of_hidden_parts = {}
        # A test of the parts covers the whole, so these are theirs to mend.
        for pair, fault in overlap.for_parts(self._fault_entries(), naming, self._visible).items():
            if self._visible.issuperset(pair):
                self._add_all([(pair, fault)])
            elif self._would_stand(pair, fault):  # it is not stored, as such parts may not exist
                of_hidden_parts[pair] = fault
        of_wholes = overlap.for_wholes(self._fault_entries(), naming, self._visible)
        self.inherited = of_hidden_parts | of_wholes

    def _would_stand(self, pair: KeyPair, fault: Outcome) -> bool:
        history = dict(self._history(pair))
        _add(history, fault)
        return rules.live_fault(history) is not None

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


def _add(history: dict[rules.HistoryKey, Outcome], outcome: Outcome) -> bool:
    """Returns whether the outcome is newer than what the history holds."""
    is_new = False
    for key in rules.history_keys(outcome):
        if outcome.found_at > history.get(key, rules.NEVER).found_at:
            history[key] = outcome
            is_new = True
    return is_new
