"""The steps by which a job's ranks test their GPUs, and agree on the collective library's limits.

Each side of a connection picks its transport alone, so ranks whose limits differ hang. The ranks of
a host need one level, and so do those of a fabric. The other limits hold for the whole job.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.interface.links import wiring_of
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import NoDevicesError, PeerError
from _torch_peer.evidence import explain, known
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Outcome
from _torch_peer.evidence.store import evidence_for
from _torch_peer.group.exchange import Round, run_round
from _torch_peer.protect import gpus, limits
from _torch_peer.protect.limits import Limits
from _torch_peer.support import host, log
from _torch_peer.support.arguments import KeyPair
from _torch_peer.support.deadline import Background, Deadline
from _torch_peer.trials.verify import no_test_for

#: Finds this rank's back end and index by a deadline, and says whether the job named that index.
OwnDevice = Callable[[Deadline], tuple[Backend, int, bool]]


class Agreement(NamedTuple):
    #: The variables that this rank must set.
    changes: dict[str, str]
    #: What is wrong on this host, if anything is.
    fault: str | None = None
    #: The ranks that need changes, and whose library has read its variables already.
    late_ranks: tuple[int, ...] = ()
    is_first_of_host: bool = False
    untested: tuple[Outcome, ...] = ()


class _Rank(NamedTuple):
    """What a rank tells the others of its host. GPUs go by their keys."""

    vendor: str
    gpu: str
    #: Otherwise it is only the current device, which the rank may not have set yet.
    is_named: bool
    visible: list[str]
    fabric: str | None
    #: Those that it knows of its own GPU, as it may have been unable to cache them.
    faults: list[tuple[str, str, Any]]


def agree(
    store: Any, rank: int, size: int, own_device: OwnDevice, has_started: bool, deadline: Deadline
) -> Agreement:
    """A collective. `has_started` is whether this rank's library may have read its variables."""

    def steps(current: Round) -> Agreement:
        return _Call(current, rank, own_device, has_started).steps()

    return run_round(store, rank, size, deadline, steps, "the test of the job's GPUs")


def _gpus_of_job(ranks: list[_Rank]) -> list[str]:
    """Ranks that have one current device have yet to choose, and may take any that they see."""
    have_chosen = len({rank.gpu for rank in ranks}) == len(ranks)
    keys = []
    for rank in ranks:
        keys += [rank.gpu] if have_chosen or rank.is_named else rank.visible
    return list(dict.fromkeys(keys))


class _Call:
    """One rank's side of one round."""

    def __init__(self, current: Round, rank: int, own_device: OwnDevice, has_started: bool) -> None:
        self._round, self._rank = current, rank
        self._own_device, self._has_started = own_device, has_started
        # Our own work ends first, so that its failure reaches the others before they give up.
        self._deadline = current.last_wait.with_reserve(current.step_seconds)
        self._host = host.host_id()
        #: None for a rank that has no GPU of our own back ends.
        self._backend: NativeBackend | None = None
        self._near: dict[int, _Rank] = {}
        self._fabric: str | None = None
        self._agreement = Agreement({})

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
        try:
            backend, index, is_named = self._own_device(self._deadline)
        except NoDevicesError:
            return
        if not isinstance(backend, NativeBackend):
            self._agreement = Agreement({}, untested=(no_test_for(backend),))
            return
        self._backend = backend
        me = Background(lambda: _introduce(backend, index, is_named)).result(self._deadline)
        me = me._replace(fabric=_fabric_of(backend, index, self._deadline))
        self._round.post(f"ranks {self._host}", me)
        if me.fabric:
            self._round.post(f"on {me.fabric}", f"{me.gpu} of {self._host}")

    def _look_around(self) -> None:
        if self._backend:
            posts = self._round.read(f"ranks {self._host}")
            self._near = {rank: _Rank(*fields) for rank, fields in posts.items()}
            self._fabric = next((near.fabric for near in self._near.values() if near.fabric), None)

    def _test(self) -> Limits:
        """It posts what holds for its host and fabric, and returns what holds for the job."""
        backend = self._backend
        if backend is None:
            return limits.NO_LIMITS
        outcomes = self._judge(backend)
        needed = gpus.limits_for(backend, outcomes, self._deadline)
        if across_fabric := self._faults_across_fabric():
            outcomes |= across_fabric
            needed = limits.STRICTEST
        present = limits.in_force(backend.vendor)
        if limits.were_set_by_us():  # as by 'torch-peer run', on this host alone
            needed = limits.strictest_of([needed, present])
        self._round.post(f"levels {self._fabric or self._host}", [needed.level, present.level])

        vetoes = [_in_words(pair, found) for pair, found in outcomes.items() if found.rule.vetoes]
        untested = [found for found in outcomes.values() if found.is_untested]
        self._round.post(f"found {self._host}", [vetoes[:1], untested[:1]])
        return needed._replace(level=None)

    def _judge(self, backend: NativeBackend) -> dict[KeyPair, Outcome]:
        """Each pair is tested by the first rank that can see it, masks aside."""
        near = {r: other for r, other in self._near.items() if other.vendor == backend.vendor.name}
        keys = _gpus_of_job(list(near.values()))
        earlier = [other for rank, other in near.items() if rank < self._rank]
        if len(keys) < 2 or any(set(other.visible) >= set(keys) for other in earlier):
            return {}
        reported = [entry for other in near.values() for entry in other.faults]
        evidence_for(backend).merge(((a, b), Outcome.from_json(f)) for a, b, f in reported)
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
        me = self._near[self._rank]
        if not (me.fabric and me.faults):
            return {}
        names = set(self._round.read(f"on {me.fabric}").values())
        return {(a, b): Outcome.from_json(fields) for a, b, fields in me.faults if b in names}

    def _settle(self, for_whole_job: Limits) -> bool:
        """Returns whether it is too late for this rank."""
        if self._backend is None:
            return False
        level = None
        if for_whole_job != limits.NO_LIMITS:
            posts = self._round.read(f"levels {self._fabric or self._host}").values()
            if any(needed is not None for needed, _ in posts):
                level = min(each for post in posts for each in post if each is not None)
        changes = limits.changes_for(self._backend.vendor, for_whole_job._replace(level=level))

        faults: list[str] = []
        untested: list[Outcome] = []
        for vetoes, doubts in self._round.read(f"found {self._host}").values():
            faults += vetoes
            untested += map(Outcome.from_json, doubts)
        is_first = self._rank == min(self._near)
        self._agreement = Agreement(changes, next(iter(faults), None), (), is_first, (*untested,))
        return bool(changes) and self._has_started


def _introduce(backend: NativeBackend, index: int, is_named: bool) -> _Rank:
    gpu = backend.key(index) or ""
    known_faults = known.faults_by_key(backend)
    faults = [(*pair, fault) for pair, fault in known_faults.items() if gpu in pair]
    visible = list(gpus.indices_by_key(backend))
    return _Rank(backend.vendor.name, gpu, is_named, visible, None, faults)


def _fabric_of(backend: NativeBackend, index: int, deadline: Deadline) -> str | None:
    def read() -> str | None:
        with wiring_of(backend.vendor, {index: backend.identity(index)}) as wiring:
            fabric = wiring.fabric(index)
        return None if fabric is None else f"{fabric.cluster_uuid}/{fabric.clique_id}"

    if backend.vendor.links.fabric is None:
        return None
    try:
        return Background(read).result(deadline.at_most(deadline.left() / 4))
    except PeerError as error:
        log.debug("This rank's fabric is unknown: %s", error)
        return None


def _in_words(pair: KeyPair, veto: Outcome) -> str:
    return f"from GPU {pair[0]} to GPU {pair[1]}, {explain.reason_for(veto)}"
