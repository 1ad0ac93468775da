"""Which GPUs to take."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from .. import ranges
from ..arguments import Pair
from ..backend import Backend
from ..errors import NoSuchSetError, PeerError
from ..model import Link, Topology
from ..native import NativeBackend
from ..vendor import LOST
from ..vendors import FAST_LINKS
from ..verify.rules import Cause, Finding
from .cliques import largest_size
from .search import Weights, best_clique, graph_of


def best_set(machine: Topology, count: int, avoided: Collection[Pair] = ()) -> tuple[int, ...]:
    """In index order. It raises NoSuchSetError if so many do not all reach each other."""
    working = _working(machine)
    if found := _best_among(machine, working, avoided, count):
        return found
    largest = _best_among(machine, working, avoided)
    there_is = f"the largest set has {len(largest)}: {ranges.as_text(largest)}"
    raise NoSuchSetError(
        f"no {count} of the {len(machine.devices)} {machine.device_type} devices all reach each "
        f"other{', without the faulty pairs' * bool(avoided)}; "
        + (there_is if largest else "none of them works")
    )


def groups(machine: Topology, avoided: Collection[Pair] = ()) -> list[tuple[int, ...]]:
    """All working devices, as the largest set, then the largest of the rest, and so on."""
    left, found = _working(machine), []
    while left:
        found.append(_best_among(machine, left, avoided))
        left = [index for index in left if index not in found[-1]]
    return found


def with_losses(backend: Backend, machine: Topology, findings: Iterable[Finding]) -> Topology:
    """The machine, with the GPUs marked that a test has found to be lost."""
    keys = {finding.gpu for finding in findings if finding.cause is Cause.LOST_GPU}
    traits = (
        (*own, LOST) if keys and LOST not in own and backend.key(device.index) in keys else own
        for device, own in zip(machine.devices, machine._traits, strict=True)
    )
    return dataclasses.replace(machine, _traits=tuple(traits))


def mask_line(backend: Backend, machine: Topology, indices: Sequence[int]) -> str:
    """The VARIABLE=value that leaves exactly these devices visible."""
    if not isinstance(backend, NativeBackend):
        raise PeerError(f"no variable is known that hides the devices of {backend.source}")
    devices = {device.index: device for device in machine.devices}
    handles = [backend.handles[index] for index in indices]
    return "=".join(backend.vendor.mask_for(handles, [devices[index] for index in indices]))


def _working(machine: Topology) -> list[int]:
    both = zip(machine.devices, machine._traits, strict=True)
    return sorted(device.index for device, traits in both if LOST not in traits)


def _best_among(
    machine: Topology, among: Sequence[int], avoided: Collection[Pair], count: int | None = None
) -> tuple[int, ...]:
    """With no count, of as many as there can be."""
    weights = _weights(machine, among, avoided)
    if count is None:
        count = largest_size(graph_of(weights), (1 << len(among)) - 1)
    nodes = {device.index: device.numa_node for device in machine.devices}
    found = best_clique(weights, [nodes[i] for i in among], count)
    return tuple(among[position] for position in found or ())


def _weights(machine: Topology, among: Sequence[int], avoided: Collection[Pair]) -> Weights:
    usable = {p: k for p, k in machine._peer_links().items() if k.access and p not in avoided}
    speeds = _speeds(usable)
    weights: list[list[int | None]] = [[None] * len(among) for _ in among]
    for (row, a), (column, b) in itertools.permutations(enumerate(among), 2):
        if (a, b) in usable and (b, a) in usable:
            weights[row][column] = min(speeds[a, b], speeds[b, a])
    return weights


def _speeds(links: Mapping[Pair, Link]) -> dict[Pair, int]:
    """In MB/s, so that sums are exact. A link with no nominal rate is ranked by its kind."""
    known = {pair: round((link.bandwidth or 0) * 1000) for pair, link in links.items()}
    on_pcie = max((known[p] for p, link in links.items() if link.kind == "pcie"), default=0)
    by_kind = dict.fromkeys(FAST_LINKS, on_pcie + 1) | {
        "same_card": 2 * max([0, *known.values()]) + 3
    }
    return {pair: known[pair] or by_kind.get(link.kind, 0) for pair, link in links.items()}
