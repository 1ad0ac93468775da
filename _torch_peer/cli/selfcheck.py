"""Runs each path of the library on the machine at hand, as a report for a bug tracker."""

import itertools
import platform
from collections.abc import Callable
from contextlib import closing

from _torch_peer import __version__
from _torch_peer.cli import choice
from _torch_peer.cli.labels import Health, printable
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


def check(open_backend: Callable[[], Backend]) -> tuple[str, Health]:
    with_torch = None if choice.torch_version() is None else choice.torch_side("selfcheck asks it")
    backend = with_torch.open_backend() if with_torch else open_backend()
    machine = describe(backend, range(backend.device_count()))
    torch = with_torch.version() if with_torch else "no torch"
    lines = [SIMULATED] if settings.simulation() else []
    lines += [
        f"torch_peer {__version__}, {torch}, Python {platform.python_version()}",
        f"system: {platform.system()} {platform.release()} {platform.machine()}",
        f"answered by: {backend.source}{backend.visibility()}",
    ]
    if isinstance(backend, NativeBackend):
        lines.append(f"driver: {backend.driver()}")
    lines += [f"{backend.device_type}:{d.index}: {printable(d.name)}" for d in machine.devices]

    tested, transfers = _transfers(backend)
    compared, agrees = ["NOT COMPARED: torch is not installed"], None
    if with_torch:
        compared, agrees = with_torch.compare(backend)
    outcomes = transfers, agrees
    outcome = False if False in outcomes else None if None in outcomes else True
    return "\n".join(lines + tested + compared), outcome


def _transfers(backend: Backend) -> tuple[list[str], Health]:
    if not isinstance(backend, NativeBackend):
        return [f"transfers: {no_test_for(backend).reason}"], True
    request = Request.by_variable()._replace(refresh=True, may_take_exclusive=True)
    pairs = list(itertools.permutations(range(backend.device_count()), 2))
    judged = judge_pairs(backend, pairs, request).items()
    outcomes = {f"{a}->{b}": f for (a, b), f in judged if f.cause is not Cause.NO_ACCESS}
    outcomes = outcomes or {"within device 0": _within_one_gpu(backend, request)}
    by_text: dict[str, list[str]] = {}
    for name, outcome in outcomes.items():
        verdict = explain.verdict_of(outcome, explain.BY_VARIABLE._replace(after_a_fix=None))
        detail = printable(verdict.reason or ", ".join(verdict.checks))
        by_text.setdefault(f"{verdict.status}: {detail}", []).append(name)
    lines = [
        f"transfers, {' '.join(names) if len(names) < 5 else f'{len(names)} pairs'}: {text}"
        for text, names in by_text.items()
    ]
    if any(outcome.is_fault for outcome in outcomes.values()):
        return lines, False
    return lines, None if any(outcome.is_untested for outcome in outcomes.values()) else True


def _within_one_gpu(backend: NativeBackend, request: Request) -> Outcome:
    """With no pair to test, two processes on one GPU still run the same code."""
    key = backend.key(0) or ""
    with closing(run_test(backend, [(key, key)], {}, request)) as news:
        found = {pair: outcome for outcomes in news for pair, outcome in outcomes.items()}
    return found.get((key, key), explain.OUT_OF_TIME)
