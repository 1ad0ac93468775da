"""Whether some devices can form a multicast team: the driver's claim, and a trial of it."""

import time
from collections.abc import Sequence
from contextlib import closing

from _torch_peer import _C
from _torch_peer.describe import usable
from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import ErrorKind, kind_of
from _torch_peer.evidence import explain, rules
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.helper import worker
from _torch_peer.helper.session import Session
from _torch_peer.helper.steps import Pace, Step, StepError, preparation
from _torch_peer.support import log
from _torch_peer.support.deadline import Background, Deadline
from _torch_peer.trials.transfers import CHECK_BYTES, outcome_of

# Other jobs may give theirs back at any time, so this one is not kept.
_NO_ROOM = "the switches have no room for another multicast object"

# By the GPUs' keys. A pass lasts, and anything else is tried again after ten minutes.
_outcomes: dict[frozenset[str], Outcome] = {}


def forms_team(backend: Backend, indices: Sequence[int], deadline: Deadline) -> bool:
    if not isinstance(backend, NativeBackend) or len(indices) < 2:
        return False
    keys, veto = Background(lambda: _keys_and_veto(backend, indices)).result(deadline)
    if veto:
        explain.warn_of_veto(*veto)
    if veto or not keys:
        return False
    team = frozenset(keys)
    outcome = _outcomes.get(team)
    if not outcome or _is_due(outcome):
        latest = _try(backend.vendor, keys, deadline)
        if latest.rule.vetoes:
            log.logger().warning("Multicast is claimed, but does not work: %s", latest.reason)
        # A trial that could not run mends nothing.
        outcome = outcome if outcome and outcome.is_fault and latest.is_untested else latest
        if outcome.reason != _NO_ROOM and not outcome.rule.needs_more_time:
            _outcomes[team] = outcome._replace(found_at=time.time())
    explain.warn_untested([outcome], explain.BY_VARIABLE, "multicast rests on the driver's word")
    return not outcome.rule.vetoes


def _is_due(outcome: Outcome) -> bool:
    return outcome.found_at < time.time() - max(outcome.rule.trusted_for, rules.TEN_MINUTES)


def _keys_and_veto(
    backend: NativeBackend, indices: Sequence[int]
) -> tuple[list[str], tuple[str, str] | None]:
    """No keys unless the driver claims multicast. A veto is a pair, and the reason against it."""
    if not all(_C.claims_multicast(backend.vendor.name, backend.handles[i]) for i in indices):
        return [], None
    keys = [backend.key(index) or "" for index in indices]
    return keys, usable.first_veto(usable.topology(backend, indices))


def _try(vendor: Vendor, keys: Sequence[str], deadline: Deadline) -> Outcome:
    """First without contexts: they take a second each, and every rank of a job may be asking."""
    start = Step("starting the driver", (worker.find, (vendor.name, keys)), Pace.START)
    call = worker.form_multicast_team, (vendor.name, keys)
    form = Step("binding memory to a multicast object", call, Pace.OPTIONAL, crosses_link=True)
    contexts = [preparation(slot, vendor, key, [CHECK_BYTES]) for slot, key in enumerate(keys)]
    with closing(Session(vendor, keys, deadline)) as session:
        failure = _first_failure(session, [start, form])
        if failure and failure.step is form and kind_of(failure.error) == ErrorKind.BUSY:
            failure = _first_failure(session, [*contexts, form])
    if failure and failure.step is form and kind_of(failure.error) == ErrorKind.FULL:
        return Outcome(Cause.LINK_ERROR, _NO_ROOM)
    return outcome_of(failure) if failure else Outcome(Cause.PASSED)


def _first_failure(session: Session, steps: Sequence[Step]) -> StepError | None:
    try:
        for step in steps:
            session.run(step)
    except StepError as failure:
        return failure
    return None
