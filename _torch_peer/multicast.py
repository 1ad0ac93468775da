"""Whether some devices can form a multicast team: the driver's claim, and a trial of it."""

import time
from collections.abc import Sequence
from contextlib import closing

from . import _C, log
from .backend import Backend
from .deadline import Background, Deadline
from .errors import DriverError
from .native import NativeBackend
from .vendor import Vendor
from .verify import rules, worker
from .verify.probe import Step, StepError
from .verify.rules import Cause, Finding, Pace
from .verify.session import Session
from .verify.transfers import CHECK_BYTES, finding_of

# By the GPUs' keys. A pass lasts, and anything else is tried again after ten minutes.
_findings: dict[frozenset[str], Finding] = {}


def forms_team(backend: Backend, indices: Sequence[int], deadline: Deadline) -> bool:
    if not isinstance(backend, NativeBackend) or len(indices) < 2:
        return False
    keys = Background(lambda: _keys_if_claimed(backend, indices)).result(deadline)
    if not keys:
        return False
    team = frozenset(keys)
    finding = _findings.get(team)
    if not finding or finding.found_at < time.time() - max(finding.rule.lasts, rules.TEN_MINUTES):
        finding = _findings[team] = _try(backend.vendor, keys, deadline)._replace(
            found_at=time.time()
        )
        if finding.rule.vetoes:
            log.logger().warning("Multicast is claimed, but does not work: %s", finding.reason)
    rules.warn_untested([finding], rules.BY_VARIABLE, "multicast rests on the driver's word")
    return not finding.rule.vetoes


def _keys_if_claimed(backend: NativeBackend, indices: Sequence[int]) -> list[str]:
    claims = (_C.claims_multicast(backend.vendor.name, backend.handles[i]) for i in indices)
    return [backend.key(index) or "" for index in indices] if all(claims) else []


def _try(vendor: Vendor, keys: Sequence[str], deadline: Deadline) -> Finding:
    """First without contexts: they take a second each, and every rank of a job may be asking."""
    start = Step("starting the driver", (worker.find, (vendor.name, keys)), Pace.START)
    call = worker.form_multicast_team, (vendor.name, keys)
    form = Step("binding memory to a multicast object", call, Pace.OPTIONAL, crosses_link=True)
    contexts = [
        Step(
            f"preparing GPU {key}",
            (worker.prepare, (slot, vendor.name, key, [CHECK_BYTES], False)),
            Pace.START,
        )
        for slot, key in enumerate(keys)
    ]
    failures = []
    with closing(Session(vendor, keys, deadline)) as session:
        for steps in [start, form], [*contexts, form]:
            try:
                for step in steps:
                    session.run(step)
                return Finding(Cause.PASSED)
            except StepError as failure:
                failures.append(finding_of(failure))
                if failure.step is not form or not isinstance(failure.error, DriverError):
                    break
    return next((finding for finding in failures if finding.is_fault), failures[-1])
