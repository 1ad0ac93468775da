"""Prove: do the bytes arrive? The work is in the core's `verify`, loaded on first use."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch_peer
from _torch_peer.deadline import Background, Deadline, check_timeout
from _torch_peer.fork import unforkable

from ._access import driver_claim
from ._compile import untraced
from ._device import DeviceLike, as_tuple, resolve_set_within, resolve_within
from ._model import publish


@untraced
def verify_peer_access(
    devices: Iterable[DeviceLike] | None = None, *, timeout: float = 30.0, refresh: bool = False
) -> "torch_peer.Verification":
    """Moves real bytes over each ordered pair that the driver claims, and checks what arrived.

    The transfers run in helper processes, so this one gets no context and cannot hang on them.
    Passes and corruption are cached until the next boot or driver change, and other faults for
    ten minutes.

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
        from _torch_peer.verify import rules, run
    request = rules.Request.by_variable()._replace(is_repeated=True)
    devices = Background(lambda: translate(ids)).result(request.deadline)
    backend, indices = resolve_within(request.deadline, devices, device_type)
    if one_way and indices[0] == indices[1]:
        return driver_claim(indices, backend.device_type)
    pairs = list(itertools.permutations(dict.fromkeys(indices), 2))
    needed = pairs[:1] if one_way else pairs
    # Both ways even so: the way back is usually asked next, and costs no more contexts.
    findings = run.judge(backend, pairs, request, needed)
    return rules.permits([findings[p] for p in needed if p in findings], rules.BY_VARIABLE)


def proves(pairs: Sequence[tuple[object, object]], translate: Translate = list) -> list[bool]:
    """For each (accessor, owner), whether its transfers are verified. A device needs no test."""
    with unforkable("an import"):
        from _torch_peer.verify import rules, run
    request = rules.Request.by_variable()._replace(is_repeated=True)
    ids = [end for pair in pairs for end in pair]
    devices = Background(lambda: translate(ids)).result(request.deadline)
    backend, ends = resolve_within(request.deadline, devices)
    resolved = list(zip(ends[::2], ends[1::2], strict=True))
    findings = run.judge(backend, [(a, b) for a, b in dict.fromkeys(resolved) if a != b], request)
    rules.warn_untested(findings.values(), rules.BY_VARIABLE, "a pair counts as not verified")
    return [a == b or findings[a, b].cause is rules.Cause.PASSED for a, b in resolved]
