"""Which ranks of one fabric to try with each other, and what the outcomes show.

A pod is the ranks of a host that see the same GPUs. A domain is the pods that may import each
other's memory, and a piece is the pods that imports have shown to be in one domain so far.

Importing is allowed throughout a domain, so a few pairs settle all. The first turn is a ring of the
pods. If that falls apart, each further turn is a star, from one piece to all those not yet settled.
So each turn's pairs grow with the ranks, and not with their square.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.support.arguments import Pair
from _torch_peer.trials.fabric import IMPORT_CHECK

MAX_STARS = 3

_UNREACHED = Outcome(Cause.OBSTRUCTED, "no rank of the rest of the fabric could be tested with it")
_PASSES = (Cause.PASSED, Cause.PARTLY_PASSED)


class FabricPlace(NamedTuple):
    """One rank's place on its fabric."""

    #: The ranks with which it shares handles. There are none if it is at fault.
    domain: Sequence[int]
    #: Why it may not use the fabric, as the rest of a sentence about the rank.
    problem: str | None = None
    #: Why its place rests on the driver's word.
    doubt: Outcome | None = None
    #: A refusal, if the fabric has several domains.
    split: str | None = None


class Domains:
    """Plans the turns of a fabric test, and draws its conclusions.

    Every rank of the fabric keeps one, and gives it the same outcomes.

    Args:
        pods: the ranks of each pod. A pod goes by its position here.
        obstacles: the ranks that have no memory to offer, each with the reason.
        earlier_faults: what stands against pairs of ranks from earlier tests.
        gpus: the GPU of each rank, since ranks may share one. By default each has its own.
    """

    def __init__(
        self,
        pods: Sequence[Sequence[int]],
        obstacles: Mapping[int, Outcome],
        earlier_faults: Mapping[Pair, Outcome],
        gpus: Mapping[int, Hashable] | None = None,
    ) -> None:
        self._obstacles = obstacles
        self._pod_of: dict[int, int] = {}
        #: The ranks that can take part, of each pod that has any.
        self._ready: dict[int, list[int]] = {}
        for pod, ranks in enumerate(pods):
            for rank in ranks:
                self._pod_of[rank] = pod
                if rank not in obstacles:
                    self._ready.setdefault(pod, []).append(rank)
        self._gpu_of = gpus or {rank: rank for rank in self._pod_of}
        #: The pieces, as a union-find forest over the pods.
        self._parents = list(range(len(pods)))

        # Only its own pass ends a pair's fault, so each is tried again, or else stands.
        self._retries: list[Pair] = []
        self._outcomes: dict[Pair, Outcome] = {}
        for (accessor, owner), fault in earlier_faults.items():
            if self._pod_of[accessor] == self._pod_of[owner]:
                continue
            if accessor in obstacles or owner in obstacles:
                self._outcomes[accessor, owner] = fault
            else:
                self._retries.append((accessor, owner))

    def turns(self) -> Iterator[list[Pair]]:
        """Yields each turn's pairs of accessor and owner. Call `record` before taking the next."""
        if len(self._ready) < 2:
            return
        yield list(dict.fromkeys(self._ring() + self._retries))

        hubs: list[int] = []
        stars = 0
        while stars < MAX_STARS:
            settled = {self._piece(hub) for hub in hubs}
            pieces = [pod for pod in self._ready if self._piece(pod) == pod]
            unsettled = [piece for piece in pieces if piece not in settled]
            if len(unsettled) < 2:
                return
            hub, *others = unsettled
            hubs.append(hub)
            if star := self._star(hub, others):
                stars += 1
                yield star

    def record(self, outcomes: Mapping[Pair, Outcome]) -> None:
        """Takes in the outcomes of one turn. A pair's first fault stands."""
        for pair, outcome in outcomes.items():
            earlier = self._outcomes.get(pair)
            if earlier is None or not earlier.is_fault:
                self._outcomes[pair] = outcome
            import_worked = len(outcome.checks) > 1
            if import_worked:
                pieces = self._pieces(pair)
                self._parents[max(pieces)] = min(pieces)

    def place(self, rank: int) -> FabricPlace:
        """Returns a rank's place on the fabric, once the turns are over."""
        refusals = self._refusals()
        at_fault = self._at_fault(refusals)
        if fault := at_fault.get(rank):
            failed = "failed the fabric test"
            if fault.found_at:
                failed = "has failed an earlier fabric test, and not passed it since"
            return FabricPlace(domain=(), problem=f"{failed}: {fault.reason}")

        own_pod = self._pod_of[rank]
        piece_of = {other: self._piece(pod) for other, pod in self._pod_of.items()}
        domain = [other for other in piece_of if other not in at_fault]
        if refusals:
            # Once some imports are refused, only those that worked join two pods.
            domain = [other for other in domain if piece_of[other] == piece_of[rank]]
            if own_pod not in self._ready:
                why = self._obstacles[rank].reason
                problem = f"could not be tested, where other imports were refused: {why}"
                return FabricPlace(domain, problem=problem)
            split = next(iter(refusals.values())).reason
            is_joined = True
        else:
            split = None
            largest_piece, _ = Counter(piece_of.values()).most_common(1)[0]
            is_joined = piece_of[rank] == largest_piece

        doubt = None
        if any(self._pod_of[other] != own_pod for other in domain):
            doubt = self._doubt(rank, is_joined=is_joined)
        return FabricPlace(domain, doubt=doubt, split=split)

    def _ring(self) -> list[Pair]:
        """Returns the pairs between each pod and the next."""
        pods = list(self._ready.values())
        first, *rest = pods
        # The shift gives each rank two partners even in a ring of two, so a fault has a culprit.
        shifted_first = first[1:] + first[:1]
        pairs = []
        for pod, next_pod in zip(pods, [*rest, shifted_first], strict=True):
            pairs += _both_ways(pod, next_pod)
        return pairs

    def _star(self, hub: int, others: Sequence[int]) -> list[Pair]:
        """Returns the pairs between one piece and each other that is not known to be apart."""
        apart = {self._pieces(pair) for pair in self._refusals()}
        pairs = []
        for other in others:
            if frozenset((hub, other)) not in apart:
                pairs += _both_ways(self._ready[hub], self._ready[other])
        return pairs

    def _piece(self, pod: int) -> int:
        """Returns the first of the pods that imports have joined it to, which names the piece."""
        while self._parents[pod] != pod:
            grandparent = self._parents[self._parents[pod]]
            self._parents[pod] = grandparent  # which shortens later searches
            pod = grandparent
        return pod

    def _pieces(self, pair: Pair) -> frozenset[int]:
        """Returns the one or two pieces that a pair of ranks is in."""
        return frozenset(self._piece(self._pod_of[rank]) for rank in pair)

    def _refusals(self) -> dict[Pair, Outcome]:
        """Returns the refused imports that part two pieces. Within one, a refusal is a fault."""
        refusals = {}
        for pair, outcome in self._outcomes.items():
            is_refused = outcome.cause is Cause.LINK_ERROR and outcome.checks == (IMPORT_CHECK,)
            if is_refused and len(self._pieces(pair)) == 2:
                refusals[pair] = outcome
        return refusals

    def _at_fault(self, refusals: Mapping[Pair, Outcome]) -> dict[int, Outcome]:
        """Returns the ranks whose GPUs are to blame, each with its first fault.

        A pair's fault is laid on the end that never passed in that role, or else on both ends.
        """
        good_accessors = set()
        good_owners = set()
        for (accessor, owner), outcome in self._outcomes.items():
            if outcome.cause in _PASSES:
                good_accessors.add(self._gpu_of[accessor])
                good_owners.add(self._gpu_of[owner])

        by_gpu = {}
        for rank, obstacle in self._obstacles.items():
            if obstacle.is_fault:
                by_gpu[self._gpu_of[rank]] = obstacle
        for (accessor, owner), outcome in self._outcomes.items():
            if not outcome.is_fault or (accessor, owner) in refusals:
                continue
            accessors_gpu = self._gpu_of[accessor]
            owners_gpu = self._gpu_of[owner]
            culprits = []
            if accessors_gpu not in good_accessors:
                culprits.append(accessors_gpu)
            if owners_gpu not in good_owners:
                culprits.append(owners_gpu)
            for gpu in culprits or (accessors_gpu, owners_gpu):
                by_gpu.setdefault(gpu, outcome)
        return {rank: by_gpu[gpu] for rank, gpu in self._gpu_of.items() if gpu in by_gpu}

    def _doubt(self, rank: int, *, is_joined: bool) -> Outcome | None:
        """Returns why a rank's place rests on the driver's word.

        It is None if imports have joined the rank to its domain, and it has wholly passed both as
        accessor and as owner.
        """
        as_accessor = []
        as_owner = []
        for (accessor, owner), outcome in self._outcomes.items():
            if accessor == rank:
                as_accessor.append(outcome)
            elif owner == rank:
                as_owner.append(outcome)
        if is_joined and _any_passed(as_accessor) and _any_passed(as_owner):
            return None
        if rank in self._obstacles:
            return self._obstacles[rank]
        for outcome in as_accessor:
            if outcome.is_untested:
                return outcome
        return _UNREACHED


def _any_passed(outcomes: Sequence[Outcome]) -> bool:
    return any(outcome.cause is Cause.PASSED for outcome in outcomes)


def _both_ways(ours: Sequence[int], theirs: Sequence[int]) -> list[Pair]:
    """Returns pairs in which each rank of two pods is both an accessor and an owner."""
    pairs = []
    for position in range(max(len(ours), len(theirs))):
        our_rank = ours[position % len(ours)]
        their_rank = theirs[position % len(theirs)]
        pairs.append((our_rank, their_rank))
        pairs.append((their_rank, our_rank))
    return pairs
