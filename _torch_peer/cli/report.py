"""The default command: describes the machine and, if asked, tests it."""

import itertools
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from .. import host
from ..backend import Backend
from ..deadline import Background, Deadline
from ..describe import describe
from ..errors import PeerError
from ..fabric import with_handles_tried
from ..helper import process
from ..machine_file import Machine, fault_that_replays
from ..model import Device, Link, Topology, Verification


class Report(NamedTuple):
    machine: Machine
    verification: Verification | None = None
    #: Why the devices and links are not described, if they are not.
    problem: str | None = None


def plain(backend: Backend) -> Report:
    topology = _describe(backend, Deadline(process.DEFAULT_TIMEOUT))
    return Report(Machine(topology, backend.vendor, host.simulation() is not None))


def verified(open_backend: Callable[[], Backend], timeout: float) -> Report:
    from ..verify import rules, run

    deadline = Deadline(timeout)
    backend, count = Background(lambda: _open_and_count(open_backend)).result(
        deadline, "the GPU driver did not start"
    )
    is_testing = threading.Event()

    def progress(done: int, total: int) -> None:
        is_testing.set()
        _show(f"Testing pairs: {done} of {total}")

    def describe_meanwhile() -> Topology:
        # After the test's own queries, which a stuck description would hold up like a hung link.
        is_testing.wait(timeout / 2)
        return _describe(backend, deadline.with_reserve(0.5))

    description = Background(describe_meanwhile)
    request = rules.Request.within(deadline)._replace(
        refresh=True,  # a health check must not be stale
        may_take_exclusive=True,
        progress=progress,
    )
    try:
        verification = run.verification(backend, range(count), request, rules.BY_FLAG)
    finally:
        is_testing.set()
        _show("")
    problem = None
    try:
        topology = description.result(deadline, "the driver did not describe the GPUs")
    except PeerError as error:
        topology, problem = _undescribed(backend, count, verification), str(error)
    verdicts = verification._verdicts
    replays = {pair: fault_that_replays(backend.vendor, v) for pair, v in verdicts.items()}
    faults = {pair: fault for pair, fault in replays.items() if fault}
    machine = Machine(topology, backend.vendor, host.simulation() is not None, verdicts, faults)
    return Report(machine, verification, problem)


def _open_and_count(open_backend: Callable[[], Backend]) -> tuple[Backend, int]:
    backend = open_backend()
    return backend, backend.device_count()


def _describe(backend: Backend, deadline: Deadline) -> Topology:
    topology = describe(backend, range(backend.device_count()))
    return with_handles_tried(backend, topology, deadline)


def _undescribed(backend: Backend, count: int, verification: Verification) -> Topology:
    """The little that the test itself shows of the machine."""
    claimed = {pair for pair in verification if verification[pair].checks}
    unknown = "the driver gave no description, and no transfer shows access"
    links = [
        Link(pair in claimed, None, "unknown", None, None, None if pair in claimed else unknown)
        for pair in itertools.product(range(count), repeat=2)
    ]
    rows = tuple(tuple(links[a * count : (a + 1) * count]) for a in range(count))
    devices = tuple(Device(index, None, None, None) for index in range(count))
    return Topology(backend.device_type, devices, rows, ((),) * count)


def _show(line: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{line:40}\r", end="", file=sys.stderr, flush=True)
