"""Describes a node while it tests and measures it, all under one deadline."""

import dataclasses
import itertools
import threading
from collections.abc import Callable

from _torch_peer.describe.machine_file import TIMINGS, Machine, fault_that_replays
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


@dataclasses.dataclass
class Examination:
    backend: Backend
    machine: Machine
    verification: Verification | None
    measurements: Measurements | None
    #: The last word of the transfer test on each pair, and the faults that a measurement found.
    outcomes: dict[Pair, Outcome]
    #: Why the devices and links are not described, if they are not.
    problem: str | None
    #: Before and after the measurement. None unless they were asked for, and given in time.
    before: Readings | None
    after: Readings | None

    @property
    def faulty(self) -> set[Pair]:
        return {pair for pair, outcome in self.outcomes.items() if outcome.is_fault}

    @property
    def unverified(self) -> set[Pair]:
        return {p for p, outcome in self.outcomes.items() if outcome.cause is not Cause.PASSED}


def examine(
    open_backend: Callable[[], Backend],
    timeout: float,
    verifies: bool,
    measures: bool,
    show: Callable[[str], None],
    takes_readings: bool = False,
) -> Examination:
    """`show` gets a line about the progress, and at last an empty one."""
    deadline = Deadline(timeout)
    backend, count = Background(lambda: _open_and_count(open_backend)).result(
        deadline, "the GPU driver did not start"
    )
    indices, has_begun = range(count), threading.Event()

    def request(doing: str, limit: Deadline) -> Request:
        def progress(done: int, total: int) -> None:
            has_begun.set()
            show(f"{doing} pairs: {done} of {total}")

        return Request.within(limit)._replace(may_take_exclusive=True, progress=progress)

    def describe_meanwhile() -> Machine:
        # After the test's own queries, which a stuck description would hold up like a hung link.
        has_begun.wait(timeout / 2)
        return snapshot(backend, deadline.with_reserve(0.5))

    def read_meanwhile() -> Readings:
        has_begun.wait(timeout / 2)
        return readings.read(backend)

    description = Background(describe_meanwhile)
    reading = Background(read_meanwhile) if takes_readings else None
    outcomes: dict[Pair, Outcome] = {}
    verification = measurements = before = after = None
    try:
        if verifies:
            testing = request("Testing", deadline.at_most(timeout / 2) if measures else deadline)
            # A health check must not be stale.
            outcomes = judge_pairs(
                backend, list(itertools.permutations(indices, 2)), testing._replace(refresh=True)
            )
        has_begun.set()
        if reading:
            before = _if_in_time(reading, deadline.at_most(timeout / 10) if measures else deadline)
        if measures:
            remedies = explain.Remedies(explain.BY_FLAG.more_time, explain.BY_VARIABLE.after_a_fix)
            measuring = request("Measuring", deadline.with_reserve(2))
            measurements, news = measure(backend, indices, measuring, remedies)
            outcomes |= {p: f for p, f in news.items() if f.is_fault or f.cause is Cause.PASSED}
        if reading and measures:
            after = _if_in_time(Background(lambda: readings.read(backend)), deadline)
    finally:
        has_begun.set()
        show("")
    if verifies:
        verification = explain.verification_of(
            backend.device_type, indices, outcomes, explain.BY_FLAG
        )
    problem = None
    try:
        machine = description.result(deadline, "the driver did not describe the GPUs")
    except PeerError as error:
        machine, problem = _undescribed(backend, count, outcomes), str(error)
    topology = with_losses(backend, machine.topology, outcomes.values())
    machine = _with_results(dataclasses.replace(machine, topology=topology), outcomes, measurements)
    return Examination(
        backend, machine, verification, measurements, outcomes, problem, before, after
    )


def _open_and_count(open_backend: Callable[[], Backend]) -> tuple[Backend, int]:
    backend = open_backend()
    return backend, backend.device_count()


def _if_in_time(reading: Background[Readings], deadline: Deadline) -> Readings | None:
    try:
        return reading.result(deadline)
    except PeerError as error:
        log.debug("Error counters and fabrics were not read: %s", error)
        return None


def _undescribed(backend: Backend, count: int, outcomes: dict[Pair, Outcome]) -> Machine:
    """The little that the test itself shows of the machine."""
    claimed = {pair for pair, outcome in outcomes.items() if outcome.checks}
    unknown = "the driver gave no description, and no transfer shows access"
    links = [
        Link(pair in claimed, None, "unknown", None, None, None if pair in claimed else unknown)
        for pair in itertools.product(range(count), repeat=2)
    ]
    rows = tuple(tuple(links[a * count : (a + 1) * count]) for a in range(count))
    devices = tuple(Device(index, None, None, None) for index in range(count))
    topology = Topology(backend.device_type, devices, rows, ((),) * count)
    return Machine(topology, backend.vendor, settings.simulation() is not None)


def _with_results(
    machine: Machine, outcomes: dict[Pair, Outcome], measurements: Measurements | None
) -> Machine:
    """So that a dump replays them."""
    verdicts = {
        pair: explain.verdict_of(found, explain.BY_FLAG) for pair, found in outcomes.items()
    }
    replays = {pair: fault_that_replays(machine.vendor, v) for pair, v in verdicts.items()}
    timings = {}
    for pair, found in measurements.items() if measurements else ():
        staged_rate = found.bandwidth if found.staged else found.host_bandwidth
        figures = None if found.staged else found.bandwidth, found.latency, staged_rate
        timings[pair] = {name: n for name, n in zip(TIMINGS, figures, strict=True) if n}
    faults = {pair: fault for pair, fault in replays.items() if fault}
    return dataclasses.replace(machine, verdicts=verdicts, faults=faults, timings=timings)
