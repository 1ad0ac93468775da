"""The steps by which the ranks of a group come to one answer.

1. Each rank introduces itself to the others of its host and of its fabric.
2. With `verify`, each tells its host which links its driver claims. The ranks then test their
   fabric, in several steps, and one rank tests the pairs of each host.
3. Each rank sends a `Summary` to all the others, from which all build the same `GroupTopology`.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from _torch_peer.describe.fitness import Defect
from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import PeerError
from _torch_peer.evidence import explain, known
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.evidence.store import Evidence, evidence_for
from _torch_peer.group import local, unfit
from _torch_peer.group.domains import FabricPlace
from _torch_peer.group.exchange import OUT_OF_STEP, Reports, Round, name_ranks, run_round
from _torch_peer.group.fabric_test import FabricTest
from _torch_peer.group.local import Member, OwnLinks
from _torch_peer.group.summary import Summary, step_back
from _torch_peer.group.topology import GroupTopology
from _torch_peer.model.topology import Link
from _torch_peer.support.arguments import KeyPair
from _torch_peer.support.deadline import Background, Deadline
from _torch_peer.support.log import warn, warn_once
from _torch_peer.trials.verify import judge_claimed

#: Finds this rank's back end and index by a deadline, and says whether it is the current device.
OwnDevice = Callable[[Deadline], tuple[Backend, int, bool]]
#: For each rank of a fabric, its GPU's name there, and that GPU's faults by the owner's name.
_FabricPosts = Mapping[int, tuple[str, dict[str, Any]]]
#: For each rank of a host, whether the driver claims each other GPU that the rank can see.
_Claims = Mapping[int, Mapping[str, bool]]


def agree(
    store: Any,
    *,
    rank: int,
    size: int,
    own_device: OwnDevice,
    verify: bool,
    deadline: Deadline,
    remedies: explain.Remedies,
) -> GroupTopology:
    """Takes this rank's part in one call of `group_topology`, and gives the call's warnings.

    Args:
        store: the group's store.
        rank: this rank, among `size`.
        size: how many ranks the group has.
        own_device: called within the first step, so that all ranks hear of its errors.
        verify: whether to test the links.
        deadline: for the whole call.
        remedies: what messages tell the user to do for more time or a new test.

    Raises:
        PeerError: on every rank, if one of them fails or does not arrive.
    """

    def steps(current: Round) -> Reports:
        call = _Call(current, rank, own_device, verify=bool(verify), remedies=remedies)
        return call.take_steps()

    summaries = run_round(store, rank, size, deadline, steps)
    _warn_of_unset_devices(summaries)
    _warn_of_untested(summaries.distinct, remedies)
    _warn_of_slowed_ranks(summaries)
    peers = GroupTopology(summaries.distinct, summaries.picks)
    if veto := peers.first_veto():
        accessor, owner = veto
        explain.warn_of_veto(f"rank {accessor} to rank {owner}", peers.reason(accessor, owner))
    return peers


def _warn_of_unset_devices(summaries: Reports) -> None:
    ranks = summaries.senders(lambda summary: summary.is_unset)
    if not ranks:
        return
    first = summaries.distinct[summaries.picks[ranks[0]]]
    warn(
        f"{name_ranks(ranks)} have the same current device, so no link between them was "
        f"examined: call torch.{first.device_type}.set_device first, or pass device"
    )


def _warn_of_slowed_ranks(summaries: Reports) -> None:
    for defect, ranks in unfit.slowed_ranks(summaries.distinct, summaries.picks).items():
        message = (
            f"the GPU of {name_ranks(ranks)} is unfit ({defect.code}), and may slow the group, "
            f"though its links are still used: {defect.evidence}. To try: {defect.remedy}"
        )
        warn_once(message, message)


def _warn_of_untested(summaries: Iterable[Summary], remedies: explain.Remedies) -> None:
    untested = []
    for summary in summaries:
        for cause, reason in summary.untested:
            untested.append(Outcome(Cause(cause), reason))
    consequence = "peer access within the group rests on the driver's word"
    explain.warn_untested(untested, remedies, consequence)


class _Call:
    """One rank's side of one round. `take_steps` gives the order of the other methods."""

    # The first step sets these.
    _backend: Backend
    _me: Member

    def __init__(
        self,
        current: Round,
        rank: int,
        own_device: OwnDevice,
        *,
        verify: bool,
        remedies: explain.Remedies,
    ) -> None:
        self._round = current
        self._rank = rank
        self._own_device = own_device
        self._verify = verify
        self._remedies = remedies
        # Our own work ends first, so that its failure reaches the others before they give up.
        self._deadline = current.last_wait.with_reserve(current.step_seconds)

        #: The ranks of this host, this one included.
        self._near: dict[int, Member] = {}
        #: The faults that any of them knows of its own GPU.
        self._known_faults: dict[KeyPair, Outcome] = {}
        self._on_fabric: _FabricPosts = {}
        self._links = OwnLinks({})

        # Only a call that tests sets these.
        self._evidence: Evidence | None = None
        self._tested_place: FabricPlace | None = None

    def take_steps(self) -> Reports:
        """Returns every rank's `Summary`."""
        _check_arrivals(self._round.all_gather(self._arrive))

        if self._verify:
            # The ranks leave that step together, so each can say how long it has left from now.
            together = time.monotonic()
            reports = self._round.all_gather(self._share_claims, self._deadline.left())
            least_time_left = reports.least  # the rank that came first runs out first
            self._deadline = Deadline(self._deadline.timeout, together + least_time_left)
            some_rank_has_fabric = any(reports.distinct)
            if some_rank_has_fabric:
                self._test_fabric()
            self._round.all_gather(self._test_host)

        reports = self._round.all_gather(lambda: self._summarise().to_json())
        summaries = [Summary.from_json(fields) for fields in reports.distinct]
        return reports._replace(distinct=summaries)

    def _arrive(self) -> bool:
        """Posts who this rank is and what faults it knows of, and returns whether it will test."""
        self._backend, index, is_default = self._own_device(self._deadline)

        def describe_me() -> Member:
            member = local.own_member(self._backend, index, is_default, self._deadline)
            if self._verify:  # the test has the last word, as the fault may have been mended
                return member
            return local.with_known_fault(member, self._backend, index)

        self._me = me = Background(describe_me).result(self._deadline)
        faults = Background(self._own_faults).result(self._deadline)
        self._round.post(f"members {me.host}", [me, _as_entries(faults)])
        if me.fabric:
            by_owner = {}
            for (accessor, owner), fault in faults.items():
                if accessor == me.key:
                    by_owner[owner] = fault
            self._round.post(f"on {me.fabric}", [me.name_on_fabric, by_owner])
        return self._verify

    def _own_faults(self) -> dict[KeyPair, Outcome]:
        faults = known.faults_by_key(self._backend)
        return {pair: fault for pair, fault in faults.items() if self._me.key in pair}

    def _look_around(self) -> None:
        """Reads what the others posted on arriving, and asks the driver for the links to them."""
        me = self._me
        for rank, (fields, faults) in self._round.read(f"members {me.host}").items():
            self._near[rank] = Member(*fields)
            self._known_faults |= self._learn(faults)
        if me.fabric:
            self._on_fabric = self._round.read(f"on {me.fabric}")
        faulty_keys = {owner for accessor, owner in self._known_faults if accessor == me.key}

        def ask_driver() -> OwnLinks:
            near = self._near.values()
            return local.own_links(self._backend, me, near, faulty_keys, self._deadline)

        self._links = Background(ask_driver).result(self._deadline)

    def _share_claims(self) -> bool:
        """Posts what the tests must know, and returns whether this rank has a fabric to test."""
        self._look_around()
        me = self._me
        backend = self._backend
        faults: dict[KeyPair, Outcome] = {}
        if isinstance(backend, NativeBackend):
            self._evidence = Background(lambda: evidence_for(backend)).result(self._round.last_wait)
            # The tester may not know of a fault that this rank could not write to the cache.
            keys = {member.key for member in self._near.values()}
            faults = self._evidence.faults_among(keys)
        claims = {peer: link.claimed for peer, link in self._links.by_peer.items()}
        self._round.post(f"claims {me.host}", [claims, _as_entries(faults)])
        if not me.fabric:
            return False
        seen_keys = {me.key, *claims}
        pod = [rank for rank, member in self._near.items() if member.key in seen_keys]
        self._round.post(f"pods {me.fabric}", pod)
        return True

    def _test_fabric(self) -> None:
        """Takes the steps of the fabric test, for as long as any rank has more to do."""
        # The test within each host keeps the other half, and whatever this one leaves.
        deadline = Deadline(self._deadline.left() / 2)
        test = FabricTest(self._round, self._rank, self._me, self._evidence, deadline)
        with closing(test):
            has_more = self._round.all_gather(test.offer)
            while any(has_more.distinct):
                has_more = self._round.all_gather(test.take_turn)
            self._tested_place = test.place

    def _test_host(self) -> None:
        """Tests the host's pairs that fall to this rank, and posts their outcomes."""
        claims = {}
        for rank, (claimed, faults) in self._round.read(f"claims {self._me.host}").items():
            claims[rank] = claimed
            self._learn(faults)
        testers = _choose_testers(self._near, claims)
        own_pairs = [pair for pair, tester in testers.items() if tester == self._rank]
        addresses = {each.key: each.pci_address for each in self._near.values() if each.pci_address}
        request = Request.within(self._deadline)
        outcomes = judge_claimed(self._backend, own_pairs, addresses, request)
        self._round.post(f"outcomes {self._me.host}", _as_entries(outcomes))

    def _summarise(self) -> Summary:
        """Returns all that the other ranks must know of this one."""
        untested = self._settle_links()
        self._veto_unfit()
        me = self._me
        place = self._tested_place or _place_without_a_test(self._rank, self._on_fabric)
        fabric_doubt = None
        if place.doubt:
            doubt = self._impersonal(place.doubt)
            untested.append(doubt)
            fabric_doubt = explain.verdict_of(doubt, self._remedies).reason
        elif me.fabric and not self._verify:
            fabric_doubt = "pass verify=True to test it"

        gpus = list(dict.fromkeys((each.device_type, each.key) for each in self._near.values()))
        models = {(each.device_type, each.key): each.model for each in self._near.values()}
        obstacles = [(outcome.cause.value, outcome.reason or "") for outcome in untested]
        return Summary(
            device_type=me.device_type,
            vendor=me.vendor,
            host_step=step_back(self._rank, self._near),
            gpu=gpus.index((me.device_type, me.key)),
            links=[self._links.by_peer.get(key) for _, key in gpus],
            why_hidden=self._links.why_hidden,
            fabric_step=step_back(self._rank, self._on_fabric) if me.fabric else None,
            domain_step=step_back(self._rank, place.domain) if place.domain else None,
            fabric_problem=me.fabric_problem or place.problem,
            fabric_doubt=fabric_doubt,
            fabric_split=place.split,
            is_unset=self._shares_gpu_by_default(),
            untested=list(dict.fromkeys(obstacles)),
            model=list(models.values()).index(me.model),
            switch_links=me.switch_links,
            defect=me.defect,
        )

    def _settle_links(self) -> list[Outcome]:
        """Puts what tests have found into this rank's links, and returns what tested nothing."""
        outcomes: dict[KeyPair, Outcome] = {}
        if self._verify:
            for entries in self._round.read(f"outcomes {self._me.host}").values():
                outcomes |= self._learn(entries)
        else:
            self._look_around()
            outcomes = self._known_faults

        untested = []
        links = self._links.by_peer
        for peer, link in links.items():
            outcome = outcomes.get((self._me.key, peer))
            if outcome is None or not link.claimed:
                continue
            if not outcome.is_fault:
                outcome = self._impersonal(outcome)
            if outcome.is_untested:
                untested.append(outcome)
            links[peer] = _with_outcome(link, outcome, self._remedies)
        return untested

    def _veto_unfit(self) -> None:
        """Takes access from this rank's links that have an unusable GPU at either end."""
        links = self._links.by_peer
        for local_rank, member in enumerate(self._near.values()):
            defect = Defect(*member.defect) if member.defect else None
            if defect is None or not unfit.vetoes(defect):
                continue
            for peer, link in links.items():
                if member.key in (self._me.key, peer):
                    links[peer] = unfit.without_access(link, local_rank, defect)

    def _shares_gpu_by_default(self) -> bool:
        """Whether this rank and another are on one GPU, and neither of them chose it."""
        if not self._me.had_other_choices:
            return False
        sharers = [member for member in self._near.values() if member.key == self._me.key]
        return sum(member.had_other_choices for member in sharers) > 1

    def _impersonal(self, outcome: Outcome) -> Outcome:
        """Names the outcome's GPU by its rank, since every host may have the same obstacle."""
        for position, member in enumerate(self._near.values()):
            if member.key == outcome.gpu:
                return outcome.calling_its_gpu(f"local rank {position}'s GPU")
        return outcome

    def _learn(self, entries: Sequence[Any]) -> dict[KeyPair, Outcome]:
        """Decodes the outcomes that another rank posted, and adds them to our evidence."""
        outcomes = {}
        for accessor, owner, fields in entries:
            outcomes[accessor, owner] = Outcome.from_json(fields)
        if self._evidence:
            self._evidence.merge(outcomes.items())
        return outcomes


def _as_entries(outcomes: Mapping[KeyPair, Outcome]) -> list[tuple[str, str, Outcome]]:
    """Returns the outcomes as a list to post, since a pair cannot be a key in JSON."""
    return [(accessor, owner, outcome) for (accessor, owner), outcome in outcomes.items()]


def _check_arrivals(arrivals: Reports) -> None:
    """Raises unless every rank has come to this call, and with the same `verify`."""
    if strangers := arrivals.senders(lambda report: not isinstance(report, bool)):
        raise PeerError(f"rank {strangers[0]} {OUT_OF_STEP}")
    if len(arrivals.distinct) > 1:
        asking = name_ranks(arrivals.senders(lambda verify: verify))
        raise PeerError(f"all ranks must pass the same verify, and only {asking} passed True")


def _choose_testers(near: Mapping[int, Member], claims: _Claims) -> dict[KeyPair, int]:
    """Returns who tests each claimed pair of one host: the first rank that can see both GPUs."""
    seen_keys = {rank: {near[rank].key, *claimed} for rank, claimed in claims.items()}
    testers = {}
    for rank, claimed in claims.items():
        for peer, is_claimed in claimed.items():
            if is_claimed:
                pair = near[rank].key, peer
                able = (other for other, keys in seen_keys.items() if keys.issuperset(pair))
                testers[pair] = next(able)
    return testers


def _with_outcome(link: Link, outcome: Outcome, remedies: explain.Remedies) -> Link:
    """Returns a claimed link with the verdict added to its reason, and vetoed if need be."""
    verdict = explain.verdict_of(outcome, remedies)
    reason = f"{link.reason}; transfer test: {verdict.status}"
    if verdict.reason:
        reason += f": {verdict.reason}"
    if link.access and outcome.rule.vetoes:
        return link.vetoed(reason)
    return replace(link, reason=reason)


def _place_without_a_test(rank: int, on_fabric: _FabricPosts) -> FabricPlace:
    """Returns a rank's place on its fabric, going by the faults that earlier tests left.

    Both ends of such a fault lose the fabric, as only a test tells which is to blame.
    """
    ranks_by_name = defaultdict(list)
    for member, (name, _) in on_fabric.items():
        ranks_by_name[name].append(member)

    at_fault: dict[int, Outcome] = {}
    for accessor, faults in on_fabric.values():
        for owner, fields in faults.items():
            if owner not in ranks_by_name:
                continue
            for end in ranks_by_name[accessor] + ranks_by_name[owner]:
                at_fault[end] = Outcome.from_json(fields)

    if rank in at_fault:
        problem = f"is in a pair that failed an earlier fabric test: {at_fault[rank].reason}"
        return FabricPlace(domain=(), problem=problem)
    return FabricPlace(domain=[member for member in on_fabric if member not in at_fault])
