"""What the evidence and the driver say of some pairs, before any trial."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.evidence import explain, notices
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.evidence.store import Evidence, evidence_for
from _torch_peer.support.arguments import KeyPair, Pair
from _torch_peer.support.deadline import Background, Deadline
from _torch_peer.support.fork import unforkable
from _torch_peer.support.mapping import map_within

_QUERY_HUNG = Outcome(Cause.HUNG, "asking the driver, which tries the link to answer: no answer")


class Asked(NamedTuple):
    """What is known of some pairs. The driver has not answered about those in neither group."""

    #: Empty for devices that cannot be tested.
    keys: dict[Pair, KeyPair]
    #: None for devices that cannot be tested.
    evidence: Evidence | None
    #: The pairs that are known to be faulty, or that the driver refuses.
    known: dict[Pair, Outcome]
    #: Those that it claims.
    claimed: set[Pair]


def ask(
    backend: Backend, pairs: Sequence[Pair], request: Request, all_needed: Sequence[Pair] = ()
) -> Asked:
    """Looks up known faults, and asks the driver about the other pairs.

    The driver is not asked at all if one of `all_needed` is known to be faulty.
    """
    deadline = request.deadline
    keys, evidence = identify(backend, pairs, deadline)
    # What is known to be faulty needs no asking, which on some drivers can itself hang.
    known = _known_faults(evidence, keys, request) if evidence else {}
    if any(pair in known for pair in all_needed):
        return Asked(keys, evidence, known, claimed=set())

    seconds_for_each = math.inf
    if evidence and backend.vendor and backend.vendor.query_crosses_link:
        with unforkable("an import"):  # other drivers' cached answers need nothing of helpers
            from _torch_peer.helper.pace import Pace, patience
        seconds_for_each = patience(Pace.QUICK, deadline.timeout)
    query = backend.remembered_claim if request.is_repeated else backend.can_access
    open_pairs = [pair for pair in pairs if pair not in known]
    stale_after = Deadline(notices.WATCH_SECONDS)
    answers, stuck = map_within(
        lambda pair: query(*pair), open_pairs, seconds_for_each, deadline.with_reserve(0.2)
    )
    if evidence and stuck:
        evidence.record({keys[pair]: _QUERY_HUNG for pair in stuck})
        evidence.save(deadline)
    elif evidence and not stale_after.left():  # another process may have found a fault meanwhile
        evidence.load(deadline.with_reserve(0.2))

    claimed = set()
    for pair, has_access in answers.items():
        if has_access:
            claimed.add(pair)
        else:
            known[pair] = explain.NO_ACCESS
    return Asked(keys, evidence, known, claimed)


def identify(
    backend: Backend, pairs: Sequence[Pair], deadline: Deadline
) -> tuple[dict[Pair, KeyPair], Evidence | None]:
    """Returns the keys of each pair, and the evidence that is kept under them.

    There is neither unless each device has a key of its own.
    """
    return Background(lambda: _identify(backend, pairs)).result(deadline)


def _identify(
    backend: Backend, pairs: Sequence[Pair]
) -> tuple[dict[Pair, KeyPair], Evidence | None]:
    if not isinstance(backend, NativeBackend) or not pairs:
        return {}, None
    indices = dict.fromkeys(itertools.chain.from_iterable(pairs))
    keys = {index: backend.key(index) or "" for index in indices}
    distinct_keys = set(keys.values())
    if "" in distinct_keys or len(distinct_keys) < len(keys):
        return {}, None
    return {(a, b): (keys[a], keys[b]) for a, b in pairs}, evidence_for(backend)


def _known_faults(
    evidence: Evidence, keys: dict[Pair, KeyPair], request: Request
) -> dict[Pair, Outcome]:
    evidence.load(request.deadline)
    suspects = [pair for pair in keys.values() if pair in evidence.vetoed or evidence.inherited]
    standing = evidence.standing(suspects, request)
    faults = {}
    for pair, key_pair in keys.items():
        outcome = standing.get(key_pair)
        if outcome and outcome.is_fault:
            faults[pair] = outcome
    return faults
