"""The steps by which a job's ranks test their GPUs, and agree on the collective library's limits.

Each side of a connection picks its transport alone, so ranks whose limits differ hang. The ranks of
a host need one level, and so do those of a fabric. The other limits hold for the whole job.
"""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.interface.links import wiring_of
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import NoDevicesError, PeerError
from _torch_peer.evidence import known
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Outcome
from _torch_peer.evidence.store import evidence_for
from _torch_peer.group.exchange import Round, run_round
from _torch_peer.protect import environment, gpus, limits, nccl_config
from _torch_peer.protect.limits import Limits
from _torch_peer.support import host, log
from _torch_peer.support.arguments import KeyPair
from _torch_peer.support.deadline import Background, Deadline
from _torch_peer.trials.verify import no_test_for


class OwnGpus(NamedTuple):
    """The GPUs that one rank uses, by their indices in its process."""

    backend: Backend
    device: int
    #: Whether the job named `device`. Otherwise it is the current one, which may not be set yet.
    is_named: bool
    #: Those between which the rank has copied tensors.
    copied_between: Collection[int]


#: Finds this rank's GPUs by a deadline. It raises NoDevicesError if the rank has none.
FindOwnGpus = Callable[[Deadline], OwnGpus]


class Agreement(NamedTuple):
    """What the ranks' meeting came to, for one of them."""

    #: The variables that this rank must set.
    changes: dict[str, str]
    #: The keys of the job's GPUs on this host.
    job_gpus: tuple[str, ...] = ()
    #: The pairs of this host that the library stays off, once the changes are made.
    vetoed: tuple[KeyPair, ...] = ()
    #: Why the first of those is vetoed, in words.
    fault: str | None = None
    #: Why some pairs of this host could not be tested.
    untested: tuple[Outcome, ...] = ()
    #: The ranks that need changes, and whose library has read its variables already.
    late_ranks: tuple[int, ...] = ()
    is_first_of_host: bool = False


def agree(
    store: Any,
    rank: int,
    size: int,
    find_own_gpus: FindOwnGpus,
    *,
    has_started: bool,
    deadline: Deadline,
) -> Agreement:
    """Tests each host's GPUs once, and tells this rank what to set. Every rank must call it.

    Args:
        store: the torch.distributed store through which the ranks meet.
        has_started: whether this rank's library may have read its variables.

    Raises:
        PeerError: on every rank, if one fails or does not come in time.
    """

    def steps(current: Round) -> Agreement:
        return _Meeting(current, rank, find_own_gpus, has_started=has_started).steps()

    return run_round(store, rank, size, deadline, steps, "the test of the job's GPUs")


class _Introduction(NamedTuple):
    """What a rank tells the others of its host. It is `OwnGpus` by keys, and a little more."""

    vendor: str
    gpu: str
    is_named: bool
    copied_between: list[str]
    visible: list[str]
    fabric: str | None
    #: Those that it knows of its own GPUs, as it may have been unable to cache them.
    faults: list[tuple[str, str, Any]]

    def faults_by_key(self) -> dict[KeyPair, Outcome]:
        return {(a, b): Outcome.from_json(fields) for a, b, fields in self.faults}


class _Levels(NamedTuple):
    """What a rank tells the others that must have the same level."""

    #: By the faults that it has found, if any.
    needed: int | None
    #: A higher level would loosen its user's setting, or the library's default.
    highest: int


class _Meeting:
    """One rank's side of one round. Each step reads what the ranks posted in the step before."""

    def __init__(
        self, current: Round, rank: int, find_own_gpus: FindOwnGpus, *, has_started: bool
    ) -> None:
        self._round = current
        self._rank = rank
        self._find_own_gpus = find_own_gpus
        self._has_started = has_started
        # Our own work ends first, so that its failure reaches the others before they give up.
        self._deadline = current.last_wait.with_reserve(current.step_seconds)
        self._host = host.host_id()
        #: None for a rank that has no GPU of our own back ends. It only takes part in the steps.
        self._backend: NativeBackend | None = None
        #: The ranks of this host whose GPUs are of the same vendor, this one included.
        self._neighbours: dict[int, _Introduction] = {}
        self._is_first_of_host = False
        #: The host's fabric, or else the host. All its ranks need one level.
        self._level_domain = self._host
        self._agreement = Agreement(changes={})

    def steps(self) -> Agreement:
        gather = self._round.all_gather
        gather(self._arrive)
        # The ranks leave that step together, and the one that came first runs out of time first.
        together = time.monotonic()
        time_left = gather(self._look_around, self._deadline.left()).least
        self._deadline = Deadline(self._deadline.timeout, together + time_left)

        needs = gather(self._test).distinct
        for_whole_job = limits.strictest_of(Limits(*fields) for fields in needs)
        late_ranks = gather(lambda: self._settle(for_whole_job)).senders(bool)
        return self._agreement._replace(late_ranks=tuple(late_ranks))

    def _arrive(self) -> None:
        """Step 1: introduces this rank to its host and its fabric."""
        try:
            own = self._find_own_gpus(self._deadline)
        except NoDevicesError:
            return
        backend = own.backend
        if not isinstance(backend, NativeBackend):
            self._agreement = Agreement(changes={}, untested=(no_test_for(backend),))
            return
        self._backend = backend
        me = Background(lambda: _introduce(backend, own)).result(self._deadline)
        me = me._replace(fabric=_fabric_of(backend, own.device, self._deadline))
        self._round.post(f"ranks {self._host}", me)
        if me.fabric:
            self._round.post(f"on {me.fabric}", f"{me.gpu} of {self._host}")

    def _look_around(self) -> None:
        """Step 2: learns who else is on this host."""
        if self._backend is None:
            return
        posts = self._round.read(f"ranks {self._host}")
        self._is_first_of_host = self._rank == min(posts)
        fabrics = []
        for rank, fields in posts.items():
            other = _Introduction(*fields)
            if other.fabric:
                fabrics.append(other.fabric)
            if other.vendor == self._backend.vendor.name:
                self._neighbours[rank] = other
        if fabrics:
            self._level_domain = fabrics[0]

    def _test(self) -> Limits:
        """Step 3: posts what holds for its host and fabric, and returns what holds for the job."""
        backend = self._backend
        if backend is None:
            return limits.NO_LIMITS
        outcomes = self._judge(backend)
        needed = gpus.limits_for(backend, outcomes, self._deadline)
        across_fabric = self._faults_across_fabric()
        if across_fabric:
            outcomes |= across_fabric
            needed = limits.STRICTEST
        # 'torch-peer run' may have set limits on this host alone, which the others need too.
        needed = limits.strictest_of([needed, environment.our_limits(backend.vendor)])

        highest = nccl_config.highest_level(backend.vendor.transfers.collectives)
        self._round.post(f"levels {self._level_domain}", _Levels(needed.level, highest))
        self._post_outcomes(outcomes)
        return needed._replace(level=None)

    def _judge(self, backend: NativeBackend) -> dict[KeyPair, Outcome]:
        """Each pair is tested by the first rank that can see it, masks aside."""
        keys = _gpus_of_job(self._neighbours.values())
        earlier = [other for rank, other in self._neighbours.items() if rank < self._rank]
        if len(keys) < 2 or any(set(other.visible) >= set(keys) for other in earlier):
            return {}
        for other in self._neighbours.values():
            evidence_for(backend).merge(other.faults_by_key().items())

        request = Request.within(self._deadline)
        visible = gpus.indices_by_key(backend)
        if visible.keys() >= set(keys) and not earlier:
            return gpus.judge_visible(backend, [visible[key] for key in keys], request)
        addresses, claimed = gpus.claims_past_mask(backend, keys, self._deadline)
        if any(other.gpu in addresses for other in earlier):
            return {}
        return gpus.judge_past_mask(backend, claimed, addresses, request)

    def _faults_across_fabric(self) -> dict[KeyPair, Outcome]:
        """Those that a group's test has left standing, from this rank's GPU to another rank's."""
        me = self._neighbours[self._rank]
        if not (me.fabric and me.faults):
            return {}
        on_fabric = set(self._round.read(f"on {me.fabric}").values())
        return {pair: fault for pair, fault in me.faults_by_key().items() if pair[1] in on_fabric}

    def _post_outcomes(self, outcomes: Mapping[KeyPair, Outcome]) -> None:
        """One fault and one untested pair are enough for the messages."""
        vetoed = [pair for pair, outcome in outcomes.items() if outcome.rule.vetoes]
        untested = [outcome for outcome in outcomes.values() if outcome.is_untested]
        faults = [gpus.veto_in_words(pair, outcomes[pair]) for pair in vetoed[:1]]
        post = {"vetoed": vetoed, "faults": faults, "untested": untested[:1]}
        self._round.post(f"outcomes {self._host}", post)

    def _settle(self, for_whole_job: Limits) -> bool:
        """Step 4: works out this rank's agreement, and returns whether it is too late for it."""
        if self._backend is None:
            return False
        vendor = self._backend.vendor
        needed = for_whole_job
        if needed != limits.NO_LIMITS:
            needed = needed._replace(level=self._shared_level())

        vetoed: list[KeyPair] = []
        faults: list[str] = []
        untested: list[Outcome] = []
        for post in self._round.read(f"outcomes {self._host}").values():
            vetoed += map(tuple, post["vetoed"])
            faults += post["faults"]
            untested += map(Outcome.from_json, post["untested"])
        self._agreement = Agreement(
            changes=environment.changes_for(vendor, needed),
            job_gpus=tuple(_gpus_of_job(self._neighbours.values())),
            vetoed=tuple(vetoed),
            fault=faults[0] if faults else None,
            untested=tuple(untested),
            is_first_of_host=self._is_first_of_host,
        )
        return self._has_started and not environment.covers(vendor, needed)

    def _shared_level(self) -> int | None:
        """The level of this host or fabric. None if it has no fault."""
        posts = self._round.read(f"levels {self._level_domain}")
        ranks = [_Levels(*fields) for fields in posts.values()]
        needed = [rank.needed for rank in ranks if rank.needed is not None]
        if not needed:
            return None
        highest = [rank.highest for rank in ranks]
        return min(needed + highest)


def _gpus_of_job(ranks: Collection[_Introduction]) -> list[str]:
    """The keys of the GPUs that these ranks of one host use, or may come to use."""
    # Ranks that have the same current device have yet to choose, and may take any that they see.
    have_chosen = len({rank.gpu for rank in ranks}) == len(ranks)
    keys = []
    for rank in ranks:
        if have_chosen or rank.is_named:
            keys += [rank.gpu, *rank.copied_between]
        else:
            keys += rank.visible
    return list(dict.fromkeys(keys))


def _introduce(backend: NativeBackend, own: OwnGpus) -> _Introduction:
    """All but the fabric, which has a shorter time limit."""
    visible = list(gpus.indices_by_key(backend))
    gpu = backend.key(own.device) or ""
    copied_between = [backend.key(index) or "" for index in sorted(own.copied_between)]
    faults = []
    for (accessor, owner), fault in known.faults_by_key(backend).items():
        if {accessor, owner} & {gpu, *copied_between}:
            faults.append((accessor, owner, fault))
    return _Introduction(
        vendor=backend.vendor.name,
        gpu=gpu,
        is_named=own.is_named,
        copied_between=copied_between,
        visible=visible,
        fabric=None,
        faults=faults,
    )


def _fabric_of(backend: NativeBackend, index: int, deadline: Deadline) -> str | None:
    """A name for the GPU's fabric. None if it has none, or if that cannot be read in time."""

    def read() -> str | None:
        with wiring_of(backend.vendor, {index: backend.identity(index)}) as wiring:
            fabric = wiring.fabric(index)
        return None if fabric is None else f"{fabric.cluster_uuid}/{fabric.clique_id}"

    if backend.vendor.links.fabric is None:
        return None
    try:
        return Background(read).result(deadline.share(1 / 4))
    except PeerError as error:
        log.debug("This rank's fabric is unknown: %s", error)
        return None
