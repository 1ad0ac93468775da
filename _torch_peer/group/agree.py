"""The steps by which the ranks of a group come to one answer."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import PeerError
from _torch_peer.evidence import explain, known
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.evidence.store import Evidence, evidence_for
from _torch_peer.group import local
from _torch_peer.group.domains import Standing
from _torch_peer.group.exchange import OUT_OF_STEP, Round, name_ranks, run_round
from _torch_peer.group.fabric_test import FabricTest
from _torch_peer.group.local import Member, Row
from _torch_peer.group.topology import Cell, GroupTopology, Summary, step_back
from _torch_peer.support.arguments import KeyPair
from _torch_peer.support.deadline import Background, Deadline
from _torch_peer.support.log import warn
from _torch_peer.trials.verify import judge_claimed

#: Finds this rank's back end and index by a deadline, and says whether it is the current device.
OwnDevice = Callable[[Deadline], tuple[Backend, int, bool]]

_NOT_ASKED = "pass verify=True to test it"


def agree(
    store: Any,
    rank: int,
    size: int,
    own_device: OwnDevice,
    verify: bool,
    deadline: Deadline,
    remedies: explain.Remedies,
) -> GroupTopology:
    def steps(current: Round) -> tuple[list[Summary], list[Summary]]:
        return _Call(current, rank, own_device, bool(verify), remedies).steps()

    distinct, summaries = run_round(store, rank, size, deadline, steps)
    if any(summary.is_unset for summary in distinct):
        ranks = [rank for rank, summary in enumerate(summaries) if summary.is_unset]
        remedy = f"call torch.{summaries[ranks[0]].device_type}.set_device first, or pass device"
        warn(
            f"{name_ranks(ranks)} have the same current device, so no link between them was "
            f"examined: {remedy}"
        )
    untested = (Outcome(Cause(cause), why) for each in distinct for cause, why in each.untested)
    explain.warn_untested(
        untested, remedies, "peer access within the group rests on the driver's word"
    )
    peers = GroupTopology(summaries)
    if any(summary.has_veto for summary in distinct) and (veto := peers.first_veto()):
        explain.warn_of_veto("rank {} to rank {}".format(*veto), peers.reason(*veto))
    return peers


class _Call:
    """One rank's side of one round."""

    def __init__(
        self,
        current: Round,
        rank: int,
        own_device: OwnDevice,
        verify: bool,
        remedies: explain.Remedies,
    ) -> None:
        self._round, self._rank = current, rank
        self._own_device, self._verify, self._remedies = own_device, verify, remedies
        # Our own work ends first, so that its failure reaches the others before they give up.
        self._deadline = current.last_wait.with_reserve(current.step_seconds)
        self._backend: Backend
        self._me: Member
        self._near: dict[int, Member] = {}
        #: Each rank's name on the fabric, and the faults that it knows of with other such names.
        self._on_fabric: dict[int, tuple[str, dict[str, Any]]] = {}
        #: Those that any rank of this host knows of its own GPU.
        self._faults: dict[KeyPair, Outcome] = {}
        self._row: Row = {}
        self._evidence: Evidence | None = None
        self._standing: Standing | None = None

    def steps(self) -> tuple[list[Summary], list[Summary]]:
        """The distinct summaries, and each rank's."""
        gather = self._round.all_gather
        arrivals = gather(self._arrive)
        if strangers := arrivals.senders(lambda report: not isinstance(report, bool)):
            raise PeerError(f"rank {strangers[0]} {OUT_OF_STEP}")
        if len(arrivals.distinct) > 1:
            asking = name_ranks(arrivals.senders(bool))
            raise PeerError(f"all ranks must pass the same verify, and only {asking} passed True")

        if self._verify:
            # The ranks leave that step together, so each can say how long it has left from now.
            together = time.monotonic()
            claims = gather(self._share_claims, self._deadline.left())
            # The rank that came first runs out first.
            self._deadline = Deadline(self._deadline.timeout, together + claims.least)
            if any(claims.distinct):
                self._test_fabric()
            gather(self._test_host)

        final = gather(self._summarise)
        distinct = [Summary.from_json(fields) for fields in final.distinct]
        return distinct, [distinct[pick] for pick in final.picks]

    def _arrive(self) -> bool:
        self._backend, index, is_default = self._own_device(self._deadline)
        arguments = self._backend, index, is_default, self._deadline
        self._me = Background(lambda: local.own_member(*arguments)).result(self._deadline)
        faults = Background(self._own_faults).result(self._deadline)
        entries = [(*pair, fault) for pair, fault in faults.items()]
        self._round.post(f"members {self._me.host}", [self._me, entries])
        if self._me.fabric:
            by_owner = {b: fault for (a, b), fault in faults.items() if a == self._me.key}
            self._round.post(f"on {self._me.fabric}", [self._me.name_on_fabric, by_owner])
        return self._verify

    def _own_faults(self) -> dict[KeyPair, Outcome]:
        faults = known.faults_by_key(self._backend)
        return {pair: fault for pair, fault in faults.items() if self._me.key in pair}

    def _look_around(self) -> None:
        posts = self._round.read(f"members {self._me.host}")
        self._near = {rank: Member(*fields) for rank, (fields, _) in posts.items()}
        self._faults = self._learn([entry for _, entries in posts.values() for entry in entries])
        if self._me.fabric:
            self._on_fabric = self._round.read(f"on {self._me.fabric}")
        faulty = {owner for accessor, owner in self._faults if accessor == self._me.key}
        arguments = self._backend, self._me, self._near.values(), faulty, self._deadline
        self._row = Background(lambda: local.own_row(*arguments)).result(self._deadline)

    def _share_claims(self) -> bool:
        """Returns whether there is a fabric to think about."""
        self._look_around()
        among: dict[KeyPair, Outcome] = {}
        if isinstance(backend := self._backend, NativeBackend):
            self._evidence = Background(lambda: evidence_for(backend)).result(self._round.last_wait)
            # The tester may not know of a fault that this rank could not write to the cache.
            keys = {member.key for member in self._near.values()}
            among = self._evidence.faults_among(keys)
        faults = [(*pair, outcome) for pair, outcome in among.items()]
        self._round.post(f"claims {self._me.host}", [self._row, faults])
        if self._me.fabric:
            seen = local.gpus_seen(self._me, self._row)
            pod = [rank for rank, member in self._near.items() if member.key in seen]
            self._round.post(f"pods {self._me.fabric}", pod)
        return bool(self._me.fabric)

    def _test_fabric(self) -> None:
        # The test within each host keeps the other half, and whatever this one leaves.
        deadline = Deadline(self._deadline.left() / 2)
        test = FabricTest(self._round, self._rank, self._me, self._evidence, deadline)
        with closing(test):
            is_going = any(self._round.all_gather(test.offer).distinct)
            while is_going:
                is_going = any(self._round.all_gather(test.take_turn).distinct)
            self._standing = test.standing

    def _test_host(self) -> None:
        posts = self._round.read(f"claims {self._me.host}")
        rows = {r: {k: Cell(*cell) for k, cell in row.items()} for r, (row, _) in posts.items()}
        self._learn([fault for _, faults in posts.values() for fault in faults])
        ours = [
            pair for pair, rank in local.probers(self._near, rows).items() if rank == self._rank
        ]
        addresses = {m.key: m.pci_address for m in self._near.values() if m.pci_address}
        request = Request.within(self._deadline)
        outcomes = judge_claimed(self._backend, ours, addresses, request)
        self._round.post(f"outcomes {self._me.host}", [(*p, f) for p, f in outcomes.items()])

    def _summarise(self) -> Summary:
        untested: list[Outcome] = []
        if self._verify:
            posts = self._round.read(f"outcomes {self._me.host}").values()
            untested = self._apply(self._learn([entry for post in posts for entry in post]))
        else:
            self._look_around()
            self._apply(self._faults)
        me, rank = self._me, self._rank
        gpus = list(dict.fromkeys((m.device_type, m.key) for m in self._near.values()))
        unset = [m for m in self._near.values() if m.had_other_choices and m.key == me.key]
        standing = self._standing or self._standing_without_a_test()
        doubt = None if self._verify or not me.fabric else _NOT_ASKED
        if standing.doubt:
            untested.append(self._impersonal(standing.doubt))
            doubt = explain.verdict_of(untested[-1], self._remedies).reason
        return Summary(
            me.device_type,
            me.vendor,
            step_back(rank, self._near),
            gpus.index((me.device_type, me.key)),
            [self._row.get(key) for _, key in gpus],
            step_back(rank, self._on_fabric) if me.fabric else None,
            step_back(rank, standing.domain) if standing.domain else None,
            me.fabric_problem or standing.problem,
            doubt,
            standing.split,
            me.had_other_choices and len(unset) > 1,
            list(dict.fromkeys((f.cause.value, f.reason or "") for f in untested)),
        )

    def _standing_without_a_test(self) -> Standing:
        """Both ends of a known fault lose the fabric, as only a test tells which is to blame."""
        ranks_by_name = defaultdict(list)
        for rank, (name, _) in self._on_fabric.items():
            ranks_by_name[name].append(rank)
        at_fault: dict[int, Outcome] = {}
        for name, faults in self._on_fabric.values():
            for owner in faults.keys() & ranks_by_name.keys():
                ends = ranks_by_name[name] + ranks_by_name[owner]
                at_fault |= dict.fromkeys(ends, Outcome.from_json(faults[owner]))
        if fault := at_fault.get(self._rank):
            return Standing((), f"is in a pair that failed an earlier fabric test: {fault.reason}")
        return Standing([rank for rank in self._on_fabric if rank not in at_fault])

    def _apply(self, outcomes: dict[KeyPair, Outcome]) -> list[Outcome]:
        """Puts the outcomes into this rank's row, and returns those that tested nothing."""
        untested = []
        for peer, cell in self._row.items():
            if cell.claimed and (outcome := outcomes.get((self._me.key, peer))):
                outcome = outcome if outcome.is_fault else self._impersonal(outcome)
                untested += [outcome] if outcome.is_untested else []
                verdict = explain.verdict_of(outcome, self._remedies)
                reason = f"{cell.reason}; transfer test: {verdict.status}"
                reason += f": {verdict.reason}" if verdict.reason else ""
                is_vetoed = cell.is_vetoed or outcome.rule.vetoes
                self._row[peer] = cell._replace(
                    access=not is_vetoed, reason=reason, is_vetoed=is_vetoed
                )
        return untested

    def _impersonal(self, outcome: Outcome) -> Outcome:
        """With ranks in place of GPUs' keys, since every host may have the same obstacle."""
        for position, member in enumerate(self._near.values()):
            if member.key == outcome.gpu:
                return outcome.calling_its_gpu(f"local rank {position}'s GPU")
        return outcome

    def _learn(self, entries: Sequence[Any]) -> dict[KeyPair, Outcome]:
        outcomes = [((a, b), Outcome.from_json(fields)) for a, b, fields in entries]
        if self._evidence:
            self._evidence.merge(outcomes)
        return dict(outcomes)
