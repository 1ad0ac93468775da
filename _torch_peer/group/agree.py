"""The steps by which the ranks of a group come to one answer."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ..backend import Backend
from ..deadline import Background, Deadline
from ..errors import PeerError
from ..log import warn
from ..native import NativeBackend
from ..verify import rules
from ..verify.evidence import evidence_for
from ..verify.run import judge_claimed
from . import local
from .exchange import Round, name_ranks, run_round
from .merge import GroupTopology, Member, Row, Tested, claimed_pairs, merge, probers, strongest

#: Finds this rank's back end and index by a deadline, and says whether it is the current device.
OwnDevice = Callable[[Deadline], tuple[Backend, int, bool]]

_REMEDIES = rules.BY_VARIABLE._replace(more_time=rules.BY_ARGUMENT.more_time)


def agree(
    store: Any, rank: int, size: int, own_device: OwnDevice, verify: bool, deadline: Deadline
) -> GroupTopology:
    call = _Call(rank, own_device, verify)
    members, rows, tested = run_round(store, rank, size, deadline, call.steps)
    _warn_of_unset_devices(members)
    consequence = "peer access within the group rests on the driver's word"
    rules.warn_untested(tested.values(), _REMEDIES, consequence)
    return merge(members, rows, tested, _REMEDIES)


class _Call:
    """One rank's side."""

    def __init__(self, rank: int, own_device: OwnDevice, verify: bool) -> None:
        self._rank = rank
        self._own_device = own_device
        self._verify = verify
        self._backend: Backend

    def steps(self, current: Round) -> tuple[list[Member], list[Row], Tested]:
        # Our own work ends first, so that its failure reaches the others before they give up.
        deadline = current.last_wait.with_reserve(1.0)
        reports = current.all_gather(lambda: self._own_member(deadline)._asdict())
        members = [Member.from_report(rank, report) for rank, report in enumerate(reports)]
        if len({member.verify for member in members}) > 1:
            asking = [rank for rank, member in enumerate(members) if member.verify]
            raise PeerError(f"all ranks must pass the same verify, and only {asking} passed True")

        # The ranks leave that step together, so each can say how long it has left from now.
        together, seconds = time.monotonic(), round(deadline.left(), 1 + (deadline.left() < 5))
        row = Background(lambda: local.own_row(self._backend, members, self._rank, deadline))
        reports = current.all_gather(lambda: [row.result(deadline), seconds])
        rows: list[Row] = [row for row, _ in reports]
        if not self._verify:
            return members, rows, {}

        # The rank that came first runs out first.
        shared = Deadline(deadline.timeout, together + min(seconds for _, seconds in reports))
        reports = current.all_gather(lambda: self._own_findings(members, rows, shared))
        tested = strongest(members, reports)
        self._learn(members[self._rank].host, tested)
        return members, rows, tested

    def _own_member(self, deadline: Deadline) -> Member:
        self._backend, index, is_default = self._own_device(deadline)
        arguments = self._backend, index, is_default, self._verify, deadline
        return Background(lambda: local.own_member(*arguments)).result(deadline)

    def _own_findings(
        self, members: Sequence[Member], rows: Sequence[Row], deadline: Deadline
    ) -> list[Any]:
        backend, me = self._backend, members[self._rank]
        near = [rank for rank, member in enumerate(members) if member.host == me.host]
        addresses = {members[r].key: at for r in near if (at := members[r].pci_address)}
        ours = probers(members, rows, near).get(self._rank, [])
        request = rules.Request.within(deadline)
        findings = judge_claimed(backend, ours, addresses, request)
        if isinstance(backend, NativeBackend):
            # The tester may not know of a fault that this rank could not write to the cache.
            evidence = evidence_for(backend)
            known = evidence.standing(claimed_pairs(members, rows, near), request)
            findings = {pair: f for pair, f in known.items() if f.is_fault} | findings
        return [[*pair, finding] for pair, finding in findings.items()]

    def _learn(self, own_host: str, tested: Tested) -> None:
        if isinstance(self._backend, NativeBackend):
            near = [((a, b), f) for (host, a, b), f in tested.items() if host == own_host]
            evidence_for(self._backend).merge(near)


def _warn_of_unset_devices(members: Sequence[Member]) -> None:
    by_gpu = defaultdict(list)
    for rank, member in enumerate(members):
        if member.had_other_choices:
            by_gpu[member.host, member.device_type, member.key].append(rank)
    for (_, device_type, _), ranks in by_gpu.items():
        if len(ranks) > 1:
            message = (
                f"{name_ranks(ranks)} have the same current device, so no link between "
                f"them was examined: call torch.{device_type}.set_device first, or pass device"
            )
            return warn(message)
