"""Judges pairs: from the evidence where it can, by a test where it must."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from typing import NamedTuple

from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import DriverError
from _torch_peer.evidence import explain, rules
from _torch_peer.evidence.cache import Cache
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.evidence.store import Evidence, evidence_for
from _torch_peer.helper.steps import Pace, patience
from _torch_peer.support.arguments import KeyPair, Pair
from _torch_peer.support.deadline import Background
from _torch_peer.support.fork import unforkable
from _torch_peer.support.mapping import map_within

_QUERY_HUNG = Outcome(Cause.HUNG, "asking the driver, which tries the link to answer: no answer")


class Asked(NamedTuple):
    """What is known of some pairs before any test."""

    #: Neither is there for devices that cannot be tested.
    keys: dict[Pair, KeyPair]
    evidence: Evidence | None
    #: The pairs that are known to be faulty, or that the driver refuses.
    found: dict[Pair, Outcome]
    #: Those that it claims. It has not answered about the rest.
    claimed: set[Pair]


def ask(
    backend: Backend, pairs: Sequence[Pair], request: Request, all_needed: Sequence[Pair] = ()
) -> Asked:
    """The driver is not asked if one of `all_needed` is known to be faulty."""
    deadline = request.deadline
    keys, evidence = Background(lambda: _identify(backend, pairs)).result(deadline)
    found: dict[Pair, Outcome] = {}
    if evidence:
        # What is known to be faulty needs no asking, which on some drivers can itself hang.
        evidence.load(deadline)
        known = evidence.standing([k for k in keys.values() if k in evidence.vetoed], request)
        found = {p: known[k] for p, k in keys.items() if k in known and known[k].is_fault}
    if not found.keys().isdisjoint(all_needed):
        return Asked(keys, evidence, found, set())
    may_hang = evidence and backend.vendor and backend.vendor.transfers.query_crosses_link
    claim = backend.remembered_claim if request.is_repeated else backend.can_access
    claims, stuck = map_within(
        lambda pair: claim(*pair),
        [pair for pair in pairs if pair not in found],
        patience(Pace.QUICK, deadline.timeout) if may_hang else math.inf,
        deadline.with_reserve(0.2),
    )
    if evidence and stuck:
        evidence.record({keys[pair]: _QUERY_HUNG for pair in stuck})
        evidence.save(deadline)
    found |= {pair: explain.NO_ACCESS for pair, claim in claims.items() if not claim}
    return Asked(keys, evidence, found, {pair for pair, claim in claims.items() if claim})


def judge_pairs(
    backend: Backend,
    pairs: Sequence[Pair],
    request: Request,
    all_needed: Sequence[Pair] = (),
    along: Sequence[Pair] = (),
) -> dict[Pair, Outcome]:
    """Asks the driver about pairs of torch's indices, and judges those that it claims.

    If one of `all_needed` is refused or known to be faulty, the others are left out.
    If there is anything to test, the pairs `along` are tested too, with the same contexts.
    """
    keys, evidence, found, claims = ask(backend, pairs, request, all_needed)
    if not found.keys().isdisjoint(all_needed):
        return found
    rest = [pair for pair in pairs if pair not in found]
    if not evidence:
        untestable = no_test_for(backend)
        return found | {pair: untestable if pair in claims else explain.UNANSWERED for pair in rest}
    assert isinstance(backend, NativeBackend)
    unanswered = [keys[pair] for pair in rest if pair not in claims]
    claimed = [keys[pair] for pair in rest if pair in claims]
    if along and len(evidence.standing(claimed, request)) < len(claimed):
        with suppress(DriverError):  # about a GPU that the caller has not asked about
            everything = judge_pairs(backend, list(dict.fromkeys([*pairs, *along])), request)
            return {pair: everything[pair] for pair in pairs}
    judged = _judge_keys(backend, evidence, claimed, unanswered, {}, request)
    return found | {pair: judged[keys[pair]] for pair in rest}


def judge_claimed(
    backend: Backend, pairs: Sequence[KeyPair], addresses: Mapping[str, str], request: Request
) -> dict[KeyPair, Outcome]:
    """Judges pairs that the driver is known to claim, even if a mask hides them here."""
    if not isinstance(backend, NativeBackend):
        return dict.fromkeys(pairs, no_test_for(backend))
    evidence = Background(lambda: evidence_for(backend)).result(request.deadline)
    return _judge_keys(backend, evidence, pairs, [], addresses, request)


def not_passed(backend: Backend, pairs: Sequence[Pair], request: Request) -> list[Pair]:
    """It tests nothing, and does not ask the driver about pairs."""
    keys, evidence = Background(lambda: _identify(backend, pairs)).result(request.deadline)
    if not evidence:
        return list(pairs)
    evidence.load(request.deadline)
    found = evidence.standing(list(keys.values()), request)
    passed = {key for key, outcome in found.items() if outcome.cause is Cause.PASSED}
    return [pair for pair in pairs if keys[pair] not in passed]


def no_test_for(backend: Backend) -> Outcome:
    reason = f"there is no transfer test for devices that {backend.source} answers for"
    return Outcome(Cause.NO_TESTER, reason)


def _identify(
    backend: Backend, pairs: Sequence[Pair]
) -> tuple[dict[Pair, KeyPair], Evidence | None]:
    """No evidence can be kept of devices that have no key each."""
    if not isinstance(backend, NativeBackend) or not pairs:
        return {}, None
    keys = {index: backend.key(index) or "" for pair in pairs for index in pair}
    if not all(keys.values()) or len(set(keys.values())) < len(keys):
        return {}, None
    return {(a, b): (keys[a], keys[b]) for a, b in pairs}, evidence_for(backend)


def _judge_keys(
    backend: NativeBackend,
    evidence: Evidence,
    claimed: Sequence[KeyPair],
    unanswered: Sequence[KeyPair],
    addresses: Mapping[str, str],
    request: Request,
) -> dict[KeyPair, Outcome]:
    deadline = request.deadline
    testing = request._replace(deadline=deadline.with_reserve(0.2))
    settle_at = deadline.at_most(deadline.left() / 4)
    found: dict[KeyPair, Outcome] = {}

    def untested() -> tuple[list[KeyPair], bool]:
        has_disk = evidence.load(testing.deadline)
        found.update(evidence.standing(claimed, request))
        return [pair for pair in claimed if pair not in found], has_disk

    has_waited = False
    missing, has_disk = untested()
    while missing and testing.deadline.left():
        # Whoever holds a GPU is probably testing these very pairs, so wait a while for them.
        gpus = {key for pair in missing for key in pair}
        locks = Cache(evidence.scope).holding(list(gpus), not settle_at.left())
        with locks if has_disk else nullcontext(gpus) as held:
            ours = [pair for pair in untested()[0] if held.issuperset(pair)] if held else []
            if ours:
                _test(backend, evidence, ours, addresses, testing, found, len(claimed))
                found |= {pair: explain.OUT_OF_TIME for pair in ours if pair not in found}
                evidence.save(deadline)
        if not ours:
            has_waited = True
            time.sleep(min(0.02, testing.deadline.left()))
        missing, has_disk = untested()

    never_tried = explain.WAITED if has_waited else explain.OUT_OF_TIME
    found |= dict.fromkeys(missing, never_tried) | dict.fromkeys(unanswered, explain.UNANSWERED)
    attempts = {pair: found[pair] for pair in claimed if pair not in missing}
    found = evidence.settle(found)
    crowded_out = evidence.record(rules.after_test(found, request.began))
    if crowded_out:
        evidence.save(deadline)
    found |= crowded_out
    if request.is_repeated:
        evidence.spare_repeats({p: f for p, f in attempts.items() if p not in crowded_out})
    evidence.spread_news(deadline)
    return found


def _test(
    backend: NativeBackend,
    evidence: Evidence,
    pairs: Sequence[KeyPair],
    addresses: Mapping[str, str],
    request: Request,
    found: dict[KeyPair, Outcome],
    total: int,
) -> None:
    """Adds to `found` as it goes, and saves often, as other processes may be waiting."""
    with unforkable("an import"):  # a cached answer needs none of this
        from _torch_peer.trials.driver import run_test

    next_save, is_unsaved = 0.0, False
    with closing(run_test(backend, pairs, addresses, request)) as news:
        for outcomes in news:
            found |= evidence.record(outcomes)
            is_unsaved = is_unsaved or bool(outcomes)
            if request.progress:
                request.progress(len(found), total)
            if is_unsaved and (began := time.monotonic()) >= next_save:
                evidence.save(request.deadline)
                # A large cache takes a while to write, which must not slow the test itself.
                next_save, is_unsaved = began + 20 * (time.monotonic() - began), False
