"""Decides whether a job's data must stay off the links between some of its GPUs."""

import itertools
from collections.abc import Iterable

from _torch_peer.errors import PeerError
from _torch_peer.evidence import explain
from _torch_peer.support import log
from torch_peer._access import standing_faults
from torch_peer._backends import choice
from torch_peer._verify import has_nothing_to_test, judge_for_job, request_by_variable

#: Whether an untested pair is tested before it is used.
is_verifying = False

# What `is_avoided` has answered, by the device type and the devices.
_decisions: dict[tuple[str, frozenset[int]], bool] = {}


def forget(*, verify: bool) -> None:
    """Drops every decision, as the vetoes or the patch have changed."""
    global is_verifying, _decisions
    is_verifying = verify
    # A new dictionary, so that a decision that another thread is still making goes to the old one.
    _decisions = {}


def is_avoided(device_type: str, indices: Iterable[int]) -> bool:
    """Whether any pair of these devices is vetoed, in either direction. It may test them first."""
    devices = frozenset(indices)
    if len(devices) < 2:
        return False
    decisions = _decisions
    if (device_type, devices) not in decisions:
        decisions[device_type, devices] = _decide(device_type, sorted(devices))
    return decisions[device_type, devices]


def _decide(device_type: str, indices: list[int]) -> bool:
    request = request_by_variable() if is_verifying else None
    try:
        backend = choice.backend_for(device_type)
        outcomes = standing_faults(backend, indices)
        if request:
            pairs = list(itertools.permutations(indices, 2))
            outcomes |= judge_for_job(backend, pairs, request)
    except PeerError as error:  # the way through the host is always right
        log.warn_once("copies", f"copies go through the host, as the driver failed: {error}")
        return True

    if any(outcome.rule.vetoes for outcome in outcomes.values()):
        explain.warn_of_vetoes(device_type, outcomes)
        return True
    consequence = "copies go directly over a pair"
    explain.warn_untested(outcomes.values(), explain.BY_VARIABLE, consequence)
    return False


def may_avoid_any(device_type: str) -> bool:
    """Whether some pair of visible devices is vetoed, or may yet be by a test that is due.

    If not, every copy may be direct until the vetoes change.
    """
    try:
        backend = choice.backend_for(device_type)
        indices = range(backend.device_count())
        if len(indices) < 2:
            return False
        if standing_faults(backend, indices):
            return True
        return is_verifying and not has_nothing_to_test(backend)
    except PeerError as error:
        log.debug("Copies stay guarded: %s", error)
        return True
