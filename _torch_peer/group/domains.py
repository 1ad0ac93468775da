"""Which ranks of one fabric to try with each other, and what the results show.

A pod is the ranks of a host that see the same GPUs. Importing is allowed within a domain of pods,
so a few pairs settle all: first a ring of the pods, and if that falls apart, a star on each of its
first few pieces. Each turn's pairs grow with the ranks.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.support.arguments import Pair

MAX_STARS = 3
IMPORT_CHECK = "fabric_import"

_UNREACHED = Outcome(Cause.OBSTRUCTED, "no rank of the rest of the fabric could be tested with it")
_PASSES = (Cause.PASSED, Cause.PARTLY_PASSED)


class Standing(NamedTuple):
    #: The ranks with which it shares handles. There are none if it is at fault.
    domain: Sequence[int]
    problem: str | None = None
    #: Why its place rests on the driver's word.
    doubt: Outcome | None = None
    #: A refusal, if the fabric has several domains.
    split: str | None = None


class Domains:
    """Every rank of the fabric keeps one, and gives it the same results."""

    def __init__(
        self,
        pods: Sequence[Sequence[int]],
        obstacles: Mapping[int, Outcome],
        earlier_faults: Mapping[Pair, Outcome],
        gpu_of: Callable[[int], Hashable] = int,
    ) -> None:
        """`obstacles` are the ranks that have no memory to offer. Ranks may share a GPU."""
        self._gpu_of = gpu_of
        self._obstacles = obstacles
        self._pod_of = {rank: number for number, pod in enumerate(pods) for rank in pod}
        ready = ([rank for rank in pod if rank not in obstacles] for pod in pods)
        self._ready = {number: ranks for number, ranks in enumerate(ready) if ranks}
        self._parents = list(range(len(pods)))
        apart = [(a, b) for a, b in earlier_faults if self._pod_of[a] != self._pod_of[b]]
        # Only its own pass ends a pair's fault, so each is tried again, or else stands.
        self._retries = [pair for pair in apart if obstacles.keys().isdisjoint(pair)]
        self._results = {p: earlier_faults[p] for p in apart if p not in self._retries}

    def turns(self) -> Iterator[list[Pair]]:
        """Each turn's (accessor, owner)s. Call `record` before taking the next."""
        ring = list(self._ready.values())
        if len(ring) < 2:
            return
        # The shift gives each rank two partners even in a ring of two, so a fault has a culprit.
        ends = [*ring[1:], ring[0][1:] + ring[0][:1]]
        yield list(dict.fromkeys(_both_ways(list(zip(ring, ends, strict=True))) + self._retries))
        hubs: list[int] = []
        stars = 0
        while stars < MAX_STARS:
            settled = {self._piece(hub) for hub in hubs}
            rest = [pod for pod in self._ready if self._piece(pod) == pod and pod not in settled]
            if len(rest) < 2:
                return
            hubs.append(hub := rest[0])
            apart = {frozenset(self._pieces(pair)) for pair in self._refusals()}
            others = [pod for pod in rest[1:] if frozenset((hub, pod)) not in apart]
            if others:
                stars += 1
                yield _both_ways([(self._ready[hub], self._ready[pod]) for pod in others])

    def record(self, results: Mapping[Pair, Outcome]) -> None:
        for pair, outcome in results.items():
            if not (pair in self._results and self._results[pair].is_fault):
                self._results[pair] = outcome
            if len(outcome.checks) > 1:  # the import worked
                first, second = sorted(self._pieces(pair))
                self._parents[second] = first

    def standing(self, rank: int) -> Standing:
        refusals = self._refusals()
        at_fault = self._at_fault(refusals)
        if fault := at_fault.get(rank):
            test = "an earlier fabric test, and not passed it since"
            test = f"has failed {test}" if fault.found_at else "failed the fabric test"
            return Standing((), f"{test}: {fault.reason}")
        pieces = {other: self._piece(pod) for other, pod in self._pod_of.items()}
        # Once some imports are refused, only those that worked join two pods.
        domain = [other for other in pieces if not refusals or pieces[other] == pieces[rank]]
        domain = [other for other in domain if other not in at_fault]
        if refusals and self._pod_of[rank] not in self._ready:
            why = self._obstacles[rank].reason
            return Standing(domain, f"could not be tested, where other imports were refused: {why}")
        is_beyond_pod = any(self._pod_of[other] != self._pod_of[rank] for other in domain)
        is_joined = bool(refusals) or pieces[rank] == Counter(pieces.values()).most_common(1)[0][0]
        doubt = self._doubt(rank, is_joined) if is_beyond_pod else None
        return Standing(domain, None, doubt, next((f.reason for f in refusals.values()), None))

    def _piece(self, pod: int) -> int:
        """The first of the pods that imports have joined it to."""
        while self._parents[pod] != pod:
            self._parents[pod] = self._parents[self._parents[pod]]
            pod = self._parents[pod]
        return pod

    def _pieces(self, pair: Pair) -> list[int]:
        return [self._piece(self._pod_of[rank]) for rank in pair]

    def _refusals(self) -> dict[Pair, Outcome]:
        """Those that part two pieces. Within a piece, a refusal is a fault like any other."""
        return {
            pair: outcome
            for pair, outcome in self._results.items()
            if (outcome.cause, outcome.checks) == (Cause.LINK_ERROR, (IMPORT_CHECK,))
            and len(set(self._pieces(pair))) == 2
        }

    def _at_fault(self, refusals: Mapping[Pair, Outcome]) -> dict[int, Outcome]:
        """The ranks on those of a fault's GPUs that never passed in that role, or else on both."""
        gpu_of = self._gpu_of
        faults = {p: f for p, f in self._results.items() if f.is_fault and p not in refusals}
        passes = [pair for pair, outcome in self._results.items() if outcome.cause in _PASSES]
        passed = {end for pair in passes for end in enumerate(map(gpu_of, pair))}
        at_fault = {gpu_of(rank): f for rank, f in self._obstacles.items() if f.is_fault}
        for pair, outcome in faults.items():
            gpus = [gpu_of(rank) for rank in pair]
            for gpu in [end[1] for end in enumerate(gpus) if end not in passed] or gpus:
                at_fault.setdefault(gpu, outcome)
        return {rank: at_fault[gpu_of(rank)] for rank in self._pod_of if gpu_of(rank) in at_fault}

    def _doubt(self, rank: int, is_joined: bool) -> Outcome | None:
        """None if it has wholly passed both as accessor and as owner."""
        own = {pair: outcome for pair, outcome in self._results.items() if rank in pair}
        roles = {pair.index(rank) for pair, f in own.items() if f.cause is Cause.PASSED}
        if len(roles) == 2 and is_joined:
            return None
        causes = (f for pair, f in own.items() if pair[0] == rank and f.is_untested)
        return self._obstacles.get(rank) or next(causes, _UNREACHED)


def _both_ways(pods: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[Pair]:
    """Pairs that cover every rank of each two pods."""
    pairs = [
        (ours[place % len(ours)], theirs[place % len(theirs)])
        for ours, theirs in pods
        for place in range(max(len(ours), len(theirs)))
    ]
    return list(dict.fromkeys(pair for a, b in pairs for pair in ((a, b), (b, a))))
