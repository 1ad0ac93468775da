"""How fast are the links, and which GPUs are best? The work is in the core, loaded on first use."""

import itertools
import operator
from collections.abc import Iterable
from typing import SupportsIndex

import torch_peer
from _torch_peer.errors import PeerError
from _torch_peer.support.arguments import check_timeout
from _torch_peer.support.deadline import Background, Deadline
from _torch_peer.support.fork import unforkable
from torch_peer._compile import untraced
from torch_peer._device import DeviceLike, as_tuple, resolve_set, resolve_set_within
from torch_peer._model import publish


@untraced
def measure_links(
    devices: Iterable[DeviceLike] | None = None, *, timeout: float = 60.0
) -> "torch_peer.Measurements":
    """Times copies over each ordered pair, one pair at a time, in a helper process.

    A pair without access is measured through the host, and marked ``staged``. Wrong bytes veto
    their pair, as in :func:`verify_peer_access`. Speeds are never cached.

    Args:
        devices: distinct devices; by default, all that are visible.
        timeout: seconds until the call returns, whatever the GPUs do.

    Example::

        >>> result = torch_peer.measure_links([0, 1])
        >>> gigabytes_per_second, microseconds = result[0, 1].bandwidth, result[0, 1].latency
    """
    deadline = Deadline(check_timeout(timeout))
    with unforkable("an import"):
        from _torch_peer.evidence import explain
        from _torch_peer.evidence.request import Request
        from _torch_peer.model.measurements import Measurements
        from _torch_peer.trials.measure import measure
    publish("Measurements")
    request = Request.within(deadline)
    listed = as_tuple(devices)
    if listed == ():
        return Measurements(None, (), {})
    backend, indices = resolve_set_within(deadline, listed)
    return measure(backend, indices, request, explain.BY_TIMEOUT_ARGUMENT)[0]


@untraced
def select_devices(
    count: SupportsIndex, *, among: Iterable[DeviceLike] | None = None, verify: bool = False
) -> tuple[int, ...]:
    """The indices, in order, of the best ``count`` devices that all reach each other.

    Sets are ranked by their slowest pair's nominal bandwidth, then by the sum over their pairs,
    then by fewest NUMA nodes, and then by lowest indices. Pairs known to be faulty are avoided.

    Args:
        count: how many.
        among: distinct devices; by default, all that are visible.
        verify: first test the pairs that are untested, within ``TORCH_PEER_TIMEOUT``.

    Raises:
        PeerError: if there is no such set. The message names the largest that there is.

    Example::

        >>> torch_peer.select_devices(2)
        (0, 3)
    """
    if isinstance(count, bool) or not isinstance(count, SupportsIndex):
        raise TypeError(f"count must be an int, not {count!r:.120}")
    size, listed = operator.index(count), as_tuple(among)
    if size < 1:
        raise PeerError(f"count must be at least 1, not {size}")
    if listed == ():
        raise PeerError("among is empty, so there is no device to select")
    with unforkable("an import"):
        from _torch_peer.describe.links import describe
        from _torch_peer.evidence import explain, known
        from _torch_peer.evidence.request import Request
        from _torch_peer.selection.choose import best_set, with_losses
        from _torch_peer.trials.verify import judge_pairs
    if not verify:
        backend, indices = resolve_set(listed)
        faults = known.faults(backend, indices)
        machine = with_losses(backend, describe(backend, indices, faults), faults.values())
        explain.warn_of_vetoes(backend.device_type, faults)
        return best_set(machine, size, faults)
    request = Request.by_variable()
    backend, indices = resolve_set_within(request.deadline, listed)
    machine = Background(lambda: describe(backend, indices)).result(request.deadline)
    outcomes = judge_pairs(backend, list(itertools.permutations(indices, 2)), request)
    machine = with_losses(backend, machine, outcomes.values())
    explain.warn_of_vetoes(backend.device_type, outcomes)
    chosen = best_set(machine, size, {pair for pair, f in outcomes.items() if f.rule.vetoes})
    # It warns of pairs that could not be tested.
    explain.answer(
        [outcomes[pair] for pair in itertools.permutations(chosen, 2)], explain.BY_VARIABLE
    )
    return chosen
