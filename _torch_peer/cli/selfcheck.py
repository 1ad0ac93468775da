"""Runs each path of the library on the machine at hand, as a report for a bug tracker."""

import itertools
import platform
from collections.abc import Callable
from contextlib import closing

from .. import __version__, host
from ..backend import Backend
from ..describe import describe
from ..native import NativeBackend
from ..verify import rules, run
from ..verify.rules import Finding
from ..verify.trial import run_test
from . import choice
from .labels import Outcome, printable
from .layout import SIMULATED


def check(open_backend: Callable[[], Backend]) -> tuple[str, Outcome]:
    with_torch = None if choice.torch_version() is None else choice.torch_side("selfcheck asks it")
    backend = with_torch.open_backend() if with_torch else open_backend()
    machine = describe(backend, range(backend.device_count()))
    torch = with_torch.version() if with_torch else "no torch"
    lines = [SIMULATED] if host.simulation() else []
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


def _transfers(backend: Backend) -> tuple[list[str], Outcome]:
    if not isinstance(backend, NativeBackend):
        return [f"transfers: {run.no_test_for(backend).reason}"], True
    request = rules.Request.by_variable()._replace(refresh=True, may_take_exclusive=True)
    pairs = list(itertools.permutations(range(backend.device_count()), 2))
    judged = run.judge(backend, pairs, request).items()
    findings = {f"{a}->{b}": f for (a, b), f in judged if f.cause is not rules.Cause.NO_ACCESS}
    findings = findings or {"within device 0": _within_one_gpu(backend, request)}
    by_text: dict[str, list[str]] = {}
    for name, finding in findings.items():
        verdict = rules.verdict_of(finding, rules.BY_VARIABLE._replace(after_a_fix=None))
        detail = printable(verdict.reason or ", ".join(verdict.checks))
        by_text.setdefault(f"{verdict.status}: {detail}", []).append(name)
    lines = [
        f"transfers, {' '.join(names) if len(names) < 5 else f'{len(names)} pairs'}: {text}"
        for text, names in by_text.items()
    ]
    if any(finding.is_fault for finding in findings.values()):
        return lines, False
    return lines, None if any(finding.is_untested for finding in findings.values()) else True


def _within_one_gpu(backend: NativeBackend, request: rules.Request) -> Finding:
    """With no pair to test, two processes on one GPU still run the same code."""
    key = backend.key(0) or ""
    with closing(run_test(backend, [(key, key)], {}, request)) as news:
        found = {pair: finding for findings in news for pair, finding in findings.items()}
    return found.get((key, key), rules.OUT_OF_TIME)
