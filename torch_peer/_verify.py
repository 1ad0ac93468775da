"""Prove: do the bytes arrive? The work is in the core's `verify`, loaded on first use."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch_peer
from _torch_peer.arguments import Pair
from _torch_peer.deadline import Background, Deadline, check_timeout
from _torch_peer.fork import unforkable

from ._access import answer
from ._compile import untraced
from ._device import DeviceLike, as_tuple, resolve_set_within, resolve_within
from ._model import publish

if TYPE_CHECKING:
    from _torch_peer.backend import Backend
    from _torch_peer.verify.rules import Finding, Request


@untraced
def verify_peer_access(
    devices: Iterable[DeviceLike] | None = None, *, timeout: float = 30.0, refresh: bool = False
) -> "torch_peer.Verification":
    """Moves real bytes over each ordered pair that the driver claims, and checks what arrived.

    The transfers run in helper processes, so this one gets no context and cannot hang on them.
    Verdicts are cached until the next boot or driver change. A fault stands until its pair passes,
    and a hang or an error is tested again once it is ten minutes old.

    Args:
        devices: distinct devices; by default, all that are visible.
        timeout: seconds until the call returns, whatever the GPUs do.
        refresh: test again. A known fault still stands unless its pair passes.

    Example::

        >>> result = torch_peer.verify_peer_access([0, 1])
        >>> result.ok, result[0, 1].status
        (True, 'verified')

    .. note:: Like the plain query, it starts the driver in this process.
    """
    deadline = Deadline(check_timeout(timeout))
    with unforkable("an import"):
        from _torch_peer.verdicts import Verification
        from _torch_peer.verify import rules, run
    publish("Verification")
    request = rules.Request.within(deadline)._replace(refresh=refresh)
    listed = as_tuple(devices)
    if listed == ():
        return Verification(None, (), {})
    backend, indices = resolve_set_within(deadline, listed)
    return run.verification(backend, indices, request, rules.BY_ARGUMENT)


#: Turns a framework's ids into devices. It may ask a driver, so it runs within the deadline.
Translate = Callable[[Any], Sequence[object]]

# The devices that this job has asked about or copied between, where `verify` was in force.
_used: "dict[Backend, set[int]]" = {}


def request_by_variable() -> "Request":
    """For callers that ask again and again, and have no argument for a timeout."""
    with unforkable("an import"):
        from _torch_peer.verify import rules
    return rules.Request.by_variable()._replace(is_repeated=True)


def judge_for_job(
    backend: "Backend", pairs: Sequence[Pair], request: "Request", all_needed: Sequence[Pair] = ()
) -> "dict[Pair, Finding]":
    """A test takes a context on each of its GPUs, so one for each pair would take minutes.

    A job that goes pair by pair therefore has all its GPUs tested once it comes to a third.
    """
    with unforkable("an import"):
        from _torch_peer import known
        from _torch_peer.verify import run
    devices = {end for pair in pairs for end in pair}
    used = _used.setdefault(backend, set())
    used.update(devices)
    along = _visible_pairs(backend) if len(devices) == 2 and len(used) > 2 else ()
    findings = run.judge(backend, pairs, request, all_needed, along)
    known.watch(backend)
    return findings


def has_nothing_to_test(backend: "Backend") -> bool:
    """Whether every visible pair has passed, or has no access."""
    with unforkable("an import"):
        from _torch_peer.verify import run
    request = request_by_variable()
    open_pairs = run.not_passed(backend, _visible_pairs(backend), request)
    # Such a driver would touch the GPUs to answer, and they may not be this job's.
    query_is_a_test = backend.vendor is not None and backend.vendor.transfer.query_crosses_link
    if query_is_a_test and len(_used.get(backend, ())) < min(3, backend.device_count()):
        return not open_pairs
    claims = Background(lambda: any(backend.remembered_claim(*pair) for pair in open_pairs))
    return not claims.result(request.deadline)


def _visible_pairs(backend: "Backend") -> list[Pair]:
    return list(itertools.permutations(range(backend.device_count()), 2))


def permits(
    ids: Sequence[object],
    device_type: object = None,
    one_way: bool = False,
    translate: Translate = list,
) -> bool:
    """Whether all these devices reach each other: the driver says so, and no evidence vetoes.

    With `one_way`, only whether the first reaches the second.
    """
    with unforkable("an import"):
        from _torch_peer import known
        from _torch_peer.verify import rules
    request = request_by_variable()
    devices = Background(lambda: translate(ids)).result(request.deadline)
    backend, indices = resolve_within(request.deadline, devices, device_type)
    if one_way and indices[0] == indices[1]:
        return answer(indices, backend.device_type)
    pairs = list(itertools.permutations(dict.fromkeys(indices), 2))
    needed = pairs[:1] if one_way else pairs
    # Both ways even so: the way back is usually asked next, and costs no more contexts.
    findings = judge_for_job(backend, pairs, request, needed)
    deciding = {pair: findings[pair] for pair in needed if pair in findings}
    known.warn_of(backend.device_type, deciding)
    return rules.permits(deciding.values(), rules.BY_VARIABLE)


def proves(pairs: Sequence[tuple[object, object]], translate: Translate = list) -> list[bool]:
    """For each (accessor, owner), whether its transfers are verified. A device needs no test."""
    with unforkable("an import"):
        from _torch_peer import known
        from _torch_peer.verify import rules
    request = request_by_variable()
    ids = [end for pair in pairs for end in pair]
    devices = Background(lambda: translate(ids)).result(request.deadline)
    backend, ends = resolve_within(request.deadline, devices)
    resolved = list(zip(ends[::2], ends[1::2], strict=True))
    findings = judge_for_job(
        backend, [(a, b) for a, b in dict.fromkeys(resolved) if a != b], request
    )
    known.warn_of(backend.device_type, findings)
    rules.warn_untested(findings.values(), rules.BY_VARIABLE, "a pair counts as not verified")
    return [a == b or findings[a, b].cause is rules.Cause.PASSED for a, b in resolved]
