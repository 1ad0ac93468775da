"""Describes a node while it tests and measures it, all under one deadline."""

import dataclasses
import itertools
import threading
from collections.abc import Callable

from .. import host, log
from ..arguments import Pair
from ..backend import Backend
from ..deadline import Background, Deadline
from ..errors import PeerError
from ..machine_file import TIMINGS, Machine, fault_that_replays
from ..measure.result import Measurements
from ..measure.run import measure
from ..model import Device, Link, Topology
from ..selection.choose import with_losses
from ..snapshot import snapshot
from ..verdicts import Verification
from ..verify import rules, run
from . import readings
from .readings import Readings


@dataclasses.dataclass
class Examination:
    backend: Backend
    machine: Machine
    verification: Verification | None
    measurements: Measurements | None
    #: The last word of the transfer test on each pair, and the faults that a measurement found.
    outcomes: dict[Pair, rules.Finding]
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
        return {
            p for p, outcome in self.outcomes.items() if outcome.cause is not rules.Cause.PASSED
        }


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

    def request(doing: str, limit: Deadline) -> rules.Request:
        def progress(done: int, total: int) -> None:
            has_begun.set()
            show(f"{doing} pairs: {done} of {total}")

        return rules.Request.within(limit)._replace(may_take_exclusive=True, progress=progress)

    def describe_meanwhile() -> Machine:
        # After the test's own queries, which a stuck description would hold up like a hung link.
        has_begun.wait(timeout / 2)
        return snapshot(backend, deadline.with_reserve(0.5))

    def read_meanwhile() -> Readings:
        has_begun.wait(timeout / 2)
        return readings.read(backend)

    description = Background(describe_meanwhile)
    reading = Background(read_meanwhile) if takes_readings else None
    outcomes: dict[Pair, rules.Finding] = {}
    verification = measurements = before = after = None
    try:
        if verifies:
            testing = request("Testing", deadline.at_most(timeout / 2) if measures else deadline)
            # A health check must not be stale.
            outcomes = run.judge(
                backend, list(itertools.permutations(indices, 2)), testing._replace(refresh=True)
            )
        has_begun.set()
        if reading:
            before = _if_in_time(reading, deadline.at_most(timeout / 10) if measures else deadline)
        if measures:
            remedies = rules.Remedies(rules.BY_FLAG.more_time, rules.BY_VARIABLE.after_a_fix)
            measuring = request("Measuring", deadline.with_reserve(2))
            measurements, news = measure(backend, indices, measuring, remedies)
            outcomes |= {
                p: f for p, f in news.items() if f.is_fault or f.cause is rules.Cause.PASSED
            }
        if reading and measures:
            after = _if_in_time(Background(lambda: readings.read(backend)), deadline)
    finally:
        has_begun.set()
        show("")
    if verifies:
        verification = run.verification_of(backend, indices, outcomes, rules.BY_FLAG)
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


def _undescribed(backend: Backend, count: int, outcomes: dict[Pair, rules.Finding]) -> Machine:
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
    return Machine(topology, backend.vendor, host.simulation() is not None)


def _with_results(
    machine: Machine, outcomes: dict[Pair, rules.Finding], measurements: Measurements | None
) -> Machine:
    """So that a dump replays them."""
    verdicts = {pair: rules.verdict_of(found, rules.BY_FLAG) for pair, found in outcomes.items()}
    replays = {pair: fault_that_replays(machine.vendor, v) for pair, v in verdicts.items()}
    timings = {}
    for pair, found in measurements._found.items() if measurements else ():
        staged_rate = found.bandwidth if found.staged else found._host_bandwidth
        figures = None if found.staged else found.bandwidth, found.latency, staged_rate
        timings[pair] = {name: n for name, n in zip(TIMINGS, figures, strict=True) if n}
    faults = {pair: fault for pair, fault in replays.items() if fault}
    return dataclasses.replace(machine, verdicts=verdicts, faults=faults, timings=timings)
