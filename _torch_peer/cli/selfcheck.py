"""torch-peer selfcheck: runs each path of the library here, as a report for a bug tracker."""

import itertools
import platform
from collections.abc import Mapping
from contextlib import closing

from _torch_peer import __version__
from _torch_peer.cli import choice, console
from _torch_peer.cli.exit_codes import Exit, as_usage_error, worst_of
from _torch_peer.cli.labels import printable
from _torch_peer.cli.layout import SIMULATED
from _torch_peer.describe.links import describe
from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.evidence import explain
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.support import settings
from _torch_peer.trials.driver import run_test
from _torch_peer.trials.verify import judge_pairs, no_test_for

#: More pairs than this with one verdict are only counted.
_MOST_PAIRS_NAMED = 4


def main(open_backend: choice.Opener) -> Exit:
    """Tests transfers, compares our answers with torch's, and prints what came of both."""
    with as_usage_error():
        settings.timeout()  # a bad value is refused before any work

    if choice.torch_version() is None:
        torch_side = None
        backend = open_backend()
        lines = _about_the_machine(backend, torch_release="no torch")
    else:
        torch_side = choice.torch_side("selfcheck asks it")
        backend = torch_side.open_backend()
        lines = _about_the_machine(backend, torch_release=torch_side.version())

    transfer_lines, transfer_status = _test_transfers(backend)
    if torch_side:
        comparison_lines, comparison_status = torch_side.compare(backend)
    else:
        comparison_lines = ["NOT COMPARED: torch is not installed"]
        comparison_status = Exit.INCONCLUSIVE

    console.show("\n".join(lines + transfer_lines + comparison_lines))
    return worst_of([transfer_status, comparison_status])


def _about_the_machine(backend: Backend, torch_release: str) -> list[str]:
    topology = describe(backend, range(backend.device_count()))
    lines = [SIMULATED] if settings.simulation() else []
    lines += [
        f"torch_peer {__version__}, {torch_release}, Python {platform.python_version()}",
        f"system: {platform.system()} {platform.release()} {platform.machine()}",
        f"answered by: {backend.source}{backend.visibility()}",
    ]
    if isinstance(backend, NativeBackend):
        lines.append(f"driver: {backend.driver()}")
    for device in topology.devices:
        lines.append(f"{backend.device_type}:{device.index}: {printable(device.name)}")
    return lines


def _test_transfers(backend: Backend) -> tuple[list[str], Exit]:
    if not isinstance(backend, NativeBackend):
        return [f"transfers: {no_test_for(backend).reason}"], Exit.OK

    request = Request.by_variable()._replace(refresh=True, may_take_exclusive=True)
    pairs = list(itertools.permutations(range(backend.device_count()), 2))
    outcomes = {}
    for (device, peer), outcome in judge_pairs(backend, pairs, request).items():
        if outcome.cause is not Cause.NO_ACCESS:
            outcomes[f"{device}->{peer}"] = outcome
    if not outcomes:
        outcomes["within device 0"] = _test_within_one_gpu(backend, request)

    lines = _line_for_each_verdict(outcomes)
    if any(outcome.is_fault for outcome in outcomes.values()):
        return lines, Exit.FAULT
    if any(outcome.is_untested for outcome in outcomes.values()):
        return lines, Exit.INCONCLUSIVE
    return lines, Exit.OK


def _test_within_one_gpu(backend: NativeBackend, request: Request) -> Outcome:
    """With no pair to test, two processes on one GPU still run the same code."""
    key = backend.key(0) or ""
    pair = (key, key)
    latest = explain.OUT_OF_TIME
    with closing(run_test(backend, [pair], {}, request)) as news:
        for outcomes in news:
            latest = outcomes.get(pair, latest)
    return latest


def _line_for_each_verdict(outcomes: Mapping[str, Outcome]) -> list[str]:
    """`outcomes` are by the names that the report gives to their pairs."""
    remedies = explain.BY_VARIABLE._replace(after_a_fix=None)
    names_by_wording: dict[str, list[str]] = {}
    for name, outcome in outcomes.items():
        verdict = explain.verdict_of(outcome, remedies)
        detail = printable(verdict.reason or ", ".join(verdict.checks))
        names_by_wording.setdefault(f"{verdict.status}: {detail}", []).append(name)

    lines = []
    for wording, names in names_by_wording.items():
        subject = " ".join(names) if len(names) <= _MOST_PAIRS_NAMED else f"{len(names)} pairs"
        lines.append(f"transfers, {subject}: {wording}")
    return lines
