"""Judges pairs: from the evidence where it can, by the transfer test where it must.

A cached answer comes through here, so whatever only a test needs is imported when one runs.
"""

import itertools
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress

from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import DriverError
from _torch_peer.evidence import explain, rules
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.evidence.store import Evidence, evidence_for
from _torch_peer.support.arguments import KeyPair, Pair
from _torch_peer.support.deadline import Background
from _torch_peer.support.fork import unforkable
from _torch_peer.trials.ask import ask, identify

_SECONDS_TO_SAVE_A_PAIR = 1e-4


def judge_pairs(
    backend: Backend,
    pairs: Sequence[Pair],
    request: Request,
    all_needed: Sequence[Pair] = (),
    along: Sequence[Pair] = (),
) -> dict[Pair, Outcome]:
    """Asks the driver about some pairs, tests those that need it, and returns each one's outcome.

    Args:
        backend: that of the devices.
        pairs: by torch's indices.
        request: the deadline, and what counts as tested already.
        all_needed: if one of these is refused or known to be faulty, nothing is tested, and the
            result has only what was known.
        along: if there is anything to test, these are tested too, with the same contexts.
    """
    keys, evidence, known, claimed = ask(backend, pairs, request, all_needed)
    if any(pair in known for pair in all_needed):
        return known
    outcomes = dict(known)
    open_pairs = [pair for pair in pairs if pair not in known]
    if not evidence:
        untestable = no_test_for(backend)
        for pair in open_pairs:
            outcomes[pair] = untestable if pair in claimed else explain.UNANSWERED
        return outcomes

    assert isinstance(backend, NativeBackend)
    claimed_keys = [keys[pair] for pair in open_pairs if pair in claimed]
    unanswered_keys = [keys[pair] for pair in open_pairs if pair not in claimed]
    if along and len(evidence.standing(claimed_keys, request)) < len(claimed_keys):
        all_pairs = list(dict.fromkeys([*pairs, *along]))
        with suppress(DriverError):  # about a GPU that the caller has not asked about
            all_outcomes = judge_pairs(backend, all_pairs, request)
            return {pair: all_outcomes[pair] for pair in pairs}

    judging = Judging(backend, evidence, claimed_keys, addresses={}, request=request)
    judged = judging.run(unanswered_keys)
    for pair in open_pairs:
        outcomes[pair] = judged[keys[pair]]
    return outcomes


def judge_claimed(
    backend: Backend, pairs: Sequence[KeyPair], addresses: Mapping[str, str], request: Request
) -> dict[KeyPair, Outcome]:
    """As `judge_pairs`, for pairs that the driver is known to claim, even if a mask hides them.

    `addresses` has the PCI addresses of the hidden GPUs, by key.
    """
    if not isinstance(backend, NativeBackend):
        return dict.fromkeys(pairs, no_test_for(backend))
    evidence = Background(lambda: evidence_for(backend)).result(request.deadline)
    return Judging(backend, evidence, pairs, addresses, request).run(unanswered=())


def not_passed(backend: Backend, pairs: Sequence[Pair], request: Request) -> list[Pair]:
    """Returns the pairs for which no pass stands. It neither tests nor asks about any pair."""
    keys, evidence = identify(backend, pairs, request.deadline)
    if not evidence:
        return list(pairs)
    evidence.load(request.deadline)
    standing = evidence.standing(list(keys.values()), request)
    passed = {key_pair for key_pair, outcome in standing.items() if outcome.cause is Cause.PASSED}
    return [pair for pair in pairs if keys[pair] not in passed]


def no_test_for(backend: Backend) -> Outcome:
    """Returns the outcome for any pair of a back end whose devices cannot be tested."""
    reason = f"there is no transfer test for devices that {backend.source} answers for"
    return Outcome(Cause.NO_TESTER, reason)


class Judging:
    """One call's work on pairs that the driver claims.

    Other processes may want the same pairs at the same time. Each GPU has a lock, so that one of
    them tests while the rest wait for its outcomes to reach the cache.
    """

    def __init__(
        self,
        backend: NativeBackend,
        evidence: Evidence,
        claimed: Sequence[KeyPair],
        addresses: Mapping[str, str],
        request: Request,
    ) -> None:
        self._backend = backend
        self._evidence = evidence
        self._claimed = claimed
        self._addresses = addresses
        self._request = request
        seconds_to_save = 0.2 + _SECONDS_TO_SAVE_A_PAIR * len(claimed)
        #: It ends a little early, which leaves time to save what was found.
        self._testing = request._replace(deadline=request.deadline.with_reserve(seconds_to_save))
        #: Until then it waits for all the GPUs that it needs. After that it tests any that it gets.
        self._wait_for_all = request.deadline.at_most(request.deadline.left() / 4)
        self._outcomes: dict[KeyPair, Outcome] = {}
        self._has_disk = False

    def run(self, unanswered: Sequence[KeyPair]) -> dict[KeyPair, Outcome]:
        """Returns an outcome for each claimed pair, and each that the driver left unanswered."""
        deadline = self._testing.deadline
        has_waited = False
        untested = self._look_up()
        while untested and deadline.left():
            if not self._test_what_is_free(untested):
                # Whoever holds a GPU is probably testing these very pairs.
                has_waited = True
                time.sleep(min(0.02, deadline.left()))
            untested = self._look_up()

        attempts = {pair: self._outcomes[pair] for pair in self._claimed if pair in self._outcomes}
        never_tried = explain.WAITED if has_waited else explain.OUT_OF_TIME
        self._outcomes |= dict.fromkeys(untested, never_tried)
        self._outcomes |= dict.fromkeys(unanswered, explain.UNANSWERED)
        return self._conclude(attempts)

    def _look_up(self) -> list[KeyPair]:
        """Takes in what the evidence now says, and returns the pairs that still have no outcome."""
        self._has_disk = self._evidence.load(self._testing.deadline)
        self._outcomes |= self._standing()
        return [pair for pair in self._claimed if pair not in self._outcomes]

    def _standing(self) -> dict[KeyPair, Outcome]:
        """Returns the outcomes that need no further test."""
        return self._evidence.standing(self._claimed, self._request)

    def _start(self, pairs: Sequence[KeyPair]) -> Generator[Mapping[KeyPair, Outcome], None, None]:
        """Starts the transfer test."""
        with unforkable("an import"):  # a cached answer needs none of this
            from _torch_peer.trials.run import run_test

        return run_test(self._backend, pairs, self._addresses, self._testing)

    def _test_what_is_free(self, untested: Sequence[KeyPair]) -> bool:
        """Tests the pairs whose GPUs it can lock, and returns whether there were any."""
        gpus = set(itertools.chain.from_iterable(untested))
        with self._lock(gpus) as held:
            if not held:
                return False
            # The last holder may have tested some of them since we looked.
            ours = [pair for pair in self._look_up() if held.issuperset(pair)]
            if not ours:
                return False
            self._test(ours)
            for pair in ours:
                self._outcomes.setdefault(pair, explain.OUT_OF_TIME)
            self._evidence.save(self._request.deadline)
        return True

    def _lock(self, gpus: set[str]) -> AbstractContextManager[set[str]]:
        if not self._has_disk:  # then there are no locks either
            return nullcontext(gpus)
        settle_for_some = not self._wait_for_all.left()
        return self._evidence.holding(list(gpus), self._request.deadline, settle_for_some)

    def _test(self, pairs: Sequence[KeyPair]) -> None:
        """Runs the test. It saves often, as other processes may be waiting."""
        request = self._testing
        next_save = 0.0
        is_unsaved = False
        with closing(self._start(pairs)) as news:
            for outcomes in news:
                self._outcomes |= self._evidence.record(outcomes)
                if outcomes:
                    is_unsaved = True
                if request.progress:
                    request.progress(len(self._outcomes), len(self._claimed))
                now = time.monotonic()
                if is_unsaved and now >= next_save:
                    self._evidence.save(request.deadline)
                    is_unsaved = False
                    # A large cache takes a while to write, which must not slow the test itself.
                    save_seconds = time.monotonic() - now
                    next_save = now + 20 * save_seconds

    def _conclude(self, attempts: Mapping[KeyPair, Outcome]) -> dict[KeyPair, Outcome]:
        """Applies the rules that need the whole test. `attempts` omits pairs never come to."""
        evidence = self._evidence
        request = self._request
        outcomes = evidence.settle(self._outcomes)
        crowded_out = evidence.record(rules.after_test(outcomes, request.began))
        if crowded_out:
            evidence.save(request.deadline)
        if request.is_repeated:
            evidence.spare_repeats(
                {pair: outcome for pair, outcome in attempts.items() if pair not in crowded_out}
            )
        evidence.spread_news(request.deadline)
        return outcomes | crowded_out
