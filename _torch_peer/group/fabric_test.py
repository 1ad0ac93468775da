"""One rank's part in the fabric test: it offers memory, and reads and writes its partners'."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from _torch_peer.drivers import vendors
from _torch_peer.errors import (
    THE_GPU,
    DriverError,
    HelperDiedError,
    HelperKilledError,
    WrongBytesError,
)
from _torch_peer.evidence.rules import Cause, Outcome, passed
from _torch_peer.evidence.store import Evidence
from _torch_peer.group.domains import IMPORT_CHECK, Domains, Standing
from _torch_peer.group.exchange import Round
from _torch_peer.group.fabric_evidence import FabricEvidence
from _torch_peer.group.local import Member
from _torch_peer.helper import worker
from _torch_peer.helper.session import Session
from _torch_peer.helper.steps import Pace, Step, StepError, engine_trial, filling_step, preparation
from _torch_peer.support.arguments import Pair
from _torch_peer.support.deadline import Deadline
from _torch_peer.trials.transfers import CHECK_BYTES, CHECKS, Check, outcome_of

# It starts with the owner's pattern. The rest is divided among those who write to it.
_BUFFER_BYTES = 2 << 20
_SLOT = 0

_OWNER_GONE = Outcome(Cause.OBSTRUCTED, "the helper process of its partner had ended")


class FabricTest:
    """`offer` and `take_turn` are actions of steps. They return whether a step must follow."""

    def __init__(
        self, current: Round, rank: int, me: Member, evidence: Evidence | None, deadline: Deadline
    ) -> None:
        self._round, self._rank, self._me, self._deadline = current, rank, me, deadline
        self._evidence = evidence
        self._known: FabricEvidence
        self._earlier_faults: dict[Pair, Outcome] = {}
        #: The first holds the memory that it offers. The last visits, until something spoils it.
        self._sessions: list[Session] = []
        self._is_spoilt = self._is_offer_gone = False
        self._pods: list[list[int]] = []
        self._turn = 0
        self._offers: dict[int, Any] = {}
        self._domains: Domains
        self._turns: Iterator[list[Pair]]
        self._broken_engines: dict[str, str] = {}
        #: None until the end, and for a rank whose fabric has no other pod.
        self.standing: Standing | None = None

    def offer(self) -> bool:
        pods = defaultdict(list)
        for rank, pod in (self._read("pods") if self._me.fabric else {}).items():
            pods[tuple(pod)].append(rank)
        if len(pods) < 2:
            return False
        self._pods = list(pods.values())
        assert self._evidence  # only our own back ends have a fabric
        self._known = FabricEvidence(self._evidence, self._me, self._round.last_wait)
        offer: dict[str, Any] = {"name": self._known.name, "faults": self._known.faults}
        try:
            self._start_helper()
            pattern = _new_pattern(CHECK_BYTES)
            export = worker.offer_to_fabric, (_SLOT, pattern)
            handle = self._run(Step(f"exporting memory of {THE_GPU}", export, gpu=self._me.key))
            offer |= {"handle": handle.hex(), "pattern": pattern}
        except StepError as failure:
            offer["obstacle"] = outcome_of(failure)
        self._post("offers", offer)
        return True

    def take_turn(self) -> bool:
        if not self._pods or self.standing:
            return False
        if self._turn == 0:
            self._read_offers()
        else:
            self._read_results()
        pairs = next(self._turns, None)
        if pairs is None:
            self.standing = self._domains.standing(self._rank)
            return False
        self._turn += 1
        owners = [owner for accessor, owner in pairs if accessor == self._rank]
        visits = ((b, self._visit(b, [a for a, owner in pairs if owner == b])) for b in owners)
        results = [(b, self._known.settle(self._gpu_of(b), found)) for b, found in visits]
        if results:
            self._post(f"turn {self._turn}", [self._is_offer_gone, results])
        return True

    def close(self) -> None:
        for session in self._sessions:
            session.close()

    def _post(self, board: str, value: Any) -> None:
        self._round.post(f"{board} {self._me.fabric}", value)

    def _read(self, board: str) -> dict[int, Any]:
        return self._round.read(f"{board} {self._me.fabric}")

    def _gpu_of(self, rank: int) -> str:
        return str(self._offers[rank]["name"])

    def _run(self, step: Step) -> Any:
        return self._sessions[-1].run(step)

    def _start_helper(self) -> None:
        if len(self._sessions) > 1:
            self._sessions.pop().close()
        vendor, key = vendors.BY_NAME[self._me.vendor or ""], self._me.key
        self._sessions.append(Session(vendor, [key], self._deadline))
        self._run(preparation(_SLOT, vendor, key, [_BUFFER_BYTES]))
        self._run(engine_trial(_SLOT, key, "copy"))
        try:
            self._run(engine_trial(_SLOT, key, "kernel"))
        except StepError as failure:
            if not isinstance(failure.error, DriverError):
                raise
            self._broken_engines["kernel"] = str(failure)
        self._is_spoilt = False

    def _read_offers(self) -> None:
        offers = self._offers = self._read("offers")
        obstacles = {
            rank: Outcome.from_json(offer["obstacle"])
            for rank, offer in offers.items()
            if "obstacle" in offer
        }
        ranks = {offer["name"]: rank for rank, offer in offers.items()}
        self._earlier_faults = {
            (accessor, ranks[owner]): Outcome.from_json(fields)
            for accessor, offer in offers.items()
            for owner, fields in offer["faults"].items()
            if owner in ranks
        }
        self._domains = Domains(self._pods, obstacles, self._earlier_faults, self._gpu_of)
        self._turns = self._domains.turns()

    def _read_results(self) -> None:
        posts = self._read(f"turn {self._turn}")
        results = {}
        for accessor, (_, visits) in posts.items():
            for owner, fields in visits:
                outcome = Outcome.from_json(fields)
                # Memory whose process has ended cannot be reached over the best of links.
                is_excused = outcome.cause is Cause.LINK_ERROR and posts[owner][0]
                instead = self._earlier_faults.get((accessor, owner), _OWNER_GONE)
                results[accessor, owner] = instead if is_excused else outcome
        self._domains.record(results)
        own = ((b, f) for (a, b), f in results.items() if a == self._rank)
        self._known.keep({self._gpu_of(b): f for b, f in own if f.is_fault and not f.found_at})

    def _visit(self, owner: int, writers: list[int]) -> Outcome:
        if self._is_spoilt:  # its next partner shows which end was at fault
            try:
                self._start_helper()
            except StepError as failure:
                return outcome_of(failure)
        offer = self._offers[owner]
        size = min(CHECK_BYTES, (_BUFFER_BYTES - CHECK_BYTES) // len(writers) // 4 * 4)
        offset = CHECK_BYTES + writers.index(self._rank) * size
        begun: tuple[str, ...] = (IMPORT_CHECK,)
        try:
            mapping = worker.map_from_fabric, (_SLOT, bytes.fromhex(offer["handle"]))
            self._run(Step("importing a fabric handle", mapping, Pace.OPTIONAL, True))
            for check in (check for check in CHECKS if check.engine not in self._broken_engines):
                begun += (check.name,)
                if check.writes:
                    self._write(check, offset, _new_pattern(size))
                else:
                    self._read_back(check, 0, tuple(offer["pattern"]))
        except StepError as failure:
            is_refusal = isinstance(failure.error, DriverError) and len(begun) == 1
            self._is_spoilt = not (is_refusal or isinstance(failure.error, WrongBytesError))
            has_ended = isinstance(failure.error, (HelperDiedError, HelperKilledError))
            self._is_offer_gone |= has_ended and len(self._sessions) == 1
            return outcome_of(failure, begun)
        return passed(begun, self._broken_engines, self._me.key)

    def _write(self, check: Check, offset: int, pattern: worker.Pattern) -> None:
        """Reads have passed by now, so one can judge the write, and the owner need not."""
        self._move(check, True, offset, pattern)
        self._read_back(check, offset, pattern)

    def _read_back(self, check: Check, offset: int, pattern: worker.Pattern) -> None:
        self._move(check, False, offset, pattern)
        self._run(Step(check.action, (worker.compare, (_SLOT, offset, pattern))))

    def _move(self, check: Check, writing: bool, offset: int, pattern: worker.Pattern) -> None:
        filling = worker.fill, (_SLOT, [(pattern, not writing)], offset)
        self._run(filling_step(self._me.key, filling))
        moving = worker.transfer, (_SLOT, check.engine, writing, offset, pattern[2])
        self._run(Step(check.action, moving, Pace.QUICK, True))


def _new_pattern(size: int) -> worker.Pattern:
    return int.from_bytes(os.urandom(6), "little"), 0, size
