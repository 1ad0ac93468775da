"""Describes a node while it tests and measures it, all under one deadline."""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from _torch_peer.describe.machine_file import Machine
from _torch_peer.describe.snapshot import snapshot
from _torch_peer.drivers.backend import Backend
from _torch_peer.errors import PeerError
from _torch_peer.evidence import explain
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.health import readings
from _torch_peer.health.readings import Readings
from _torch_peer.model.measurements import Measurements
from _torch_peer.model.topology import Device, Link, Topology
from _torch_peer.model.verdicts import Verification
from _torch_peer.selection.choose import with_losses
from _torch_peer.support import log, settings
from _torch_peer.support.arguments import Pair
from _torch_peer.support.deadline import Background, Deadline
from _torch_peer.trials.measure import measure
from _torch_peer.trials.verify import judge_pairs

#: It is told the activity, the pairs that are done, and how many there are.
ShowProgress = Callable[[str, int, int], None]


class Plan(NamedTuple):
    """What an examination does, besides describing the node."""

    verify: bool
    measure: bool
    take_readings: bool


@dataclasses.dataclass
class Examination:
    """All that was learnt about a node. What the plan left out is None."""

    backend: Backend
    machine: Machine
    #: Why the devices and links are not described, if they are not.
    why_undescribed: str | None
    #: The last word of the transfer test on each pair, and the faults that a measurement found.
    outcomes: dict[Pair, Outcome]
    verification: Verification | None
    measurements: Measurements | None
    #: Before and after the measurement. They are also None if the driver did not give them in time.
    before: Readings | None
    after: Readings | None

    @property
    def faulty(self) -> set[Pair]:
        return {pair for pair, outcome in self.outcomes.items() if outcome.is_fault}

    @property
    def verified(self) -> set[Pair]:
        return {pair for pair, outcome in self.outcomes.items() if outcome.cause is Cause.PASSED}


def examine(
    backend: Backend,
    indices: Sequence[int],
    plan: Plan,
    deadline: Deadline,
    show_progress: ShowProgress,
) -> Examination:
    """Carries out the plan on the devices `indices`, which are all that the back end has."""
    return _Examiner(backend, indices, plan, deadline, show_progress).run()


@dataclasses.dataclass
class _Examiner:
    """The trials run on the caller's thread, and the description and the readings beside them."""

    backend: Backend
    indices: Sequence[int]
    plan: Plan
    deadline: Deadline
    show_progress: ShowProgress
    #: The other threads wait for it. The test must first make its own queries, which a stuck
    #: description would hold up, so that they looked like a hung link.
    test_has_begun: threading.Event = dataclasses.field(default_factory=threading.Event)

    def run(self) -> Examination:
        describing = Background(self._describe)
        reading = Background(self._read) if self.plan.take_readings else None
        try:
            outcomes = self._test() if self.plan.verify else {}
        finally:
            self.test_has_begun.set()

        before = after = measurements = None
        if reading:
            before = _if_in_time(reading, self._deadline_before_measuring(share=0.1))
        if self.plan.measure:
            measurements, news = self._measure()
            outcomes |= news
            if reading:
                after = _if_in_time(Background(self._read), self.deadline)

        verification = None
        if self.plan.verify:
            verification = explain.verification_of(
                self.backend.device_type, self.indices, outcomes, explain.BY_FLAG
            )

        why_undescribed = None
        try:
            machine = describing.result(self.deadline, "the driver did not describe the GPUs")
        except PeerError as error:
            machine = _undescribed(self.backend, self.indices, outcomes)
            why_undescribed = str(error)
        topology = with_losses(self.backend, machine.topology, outcomes.values())

        return Examination(
            backend=self.backend,
            machine=dataclasses.replace(machine, topology=topology),
            why_undescribed=why_undescribed,
            outcomes=outcomes,
            verification=verification,
            measurements=measurements,
            before=before,
            after=after,
        )

    def _describe(self) -> Machine:
        self.test_has_begun.wait(self.deadline.timeout / 2)
        return snapshot(self.backend, self.deadline.with_reserve(0.5))

    def _read(self) -> Readings:
        self.test_has_begun.wait(self.deadline.timeout / 2)
        return readings.read(self.backend)

    def _test(self) -> dict[Pair, Outcome]:
        request = self._request("Testing", self._deadline_before_measuring(share=0.5))
        pairs = list(itertools.permutations(self.indices, 2))
        # A health check must not be stale.
        return judge_pairs(self.backend, pairs, request._replace(refresh=True))

    def _measure(self) -> tuple[Measurements, dict[Pair, Outcome]]:
        """Returns the figures, and those outcomes that take the place of the transfer test's."""
        request = self._request("Measuring", self.deadline.with_reserve(2))
        remedies = explain.BY_FLAG._replace(after_a_fix=explain.BY_VARIABLE.after_a_fix)
        measurements, outcomes = measure(self.backend, self.indices, request, remedies)
        decisive = {}
        for pair, outcome in outcomes.items():
            if outcome.is_fault or outcome.cause is Cause.PASSED:
                decisive[pair] = outcome
        return measurements, decisive

    def _deadline_before_measuring(self, share: float) -> Deadline:
        """A step gets only a share of the timeout if a measurement follows it."""
        if self.plan.measure:
            return self.deadline.at_most(share * self.deadline.timeout)
        return self.deadline

    def _request(self, activity: str, deadline: Deadline) -> Request:
        def progress(done: int, total: int) -> None:
            self.test_has_begun.set()
            self.show_progress(activity, done, total)

        return Request.within(deadline)._replace(may_take_exclusive=True, progress=progress)


def _if_in_time(reading: Background[Readings], deadline: Deadline) -> Readings | None:
    try:
        return reading.result(deadline)
    except PeerError as error:
        log.debug("Error counters and fabrics were not read: %s", error)
        return None


def _undescribed(
    backend: Backend, indices: Sequence[int], outcomes: Mapping[Pair, Outcome]
) -> Machine:
    """Returns the little that the test itself shows of the machine: a tested pair has access."""
    with_access = Link(
        access=True, atomics=None, kind="unknown", count=None, pcie_path=None, reason=None
    )
    reason = "the driver gave no description, and no transfer shows access"
    without_access = dataclasses.replace(with_access, access=False, reason=reason)
    tested = {pair for pair, outcome in outcomes.items() if outcome.checks}

    rows = []
    for device in indices:
        row = [with_access if (device, peer) in tested else without_access for peer in indices]
        rows.append(tuple(row))
    devices = tuple(Device(index, name=None, uuid=None, pci_address=None) for index in indices)
    no_traits = tuple(() for _ in indices)
    topology = Topology(backend.device_type, devices, tuple(rows), no_traits)
    return Machine(topology, backend.vendor, is_simulated=settings.simulation() is not None)
