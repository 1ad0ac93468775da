"""Which GPUs to take."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.link_kinds import FAST_LINKS
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import NoSuchSetError, PeerError
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.model.topology import LOST, Link, Topology
from _torch_peer.selection.cliques import largest_size
from _torch_peer.selection.search import Weights, best_clique, graph_of
from _torch_peer.support import ranges
from _torch_peer.support.arguments import Pair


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


def with_losses(backend: Backend, machine: Topology, outcomes: Iterable[Outcome]) -> Topology:
    """The machine, with the GPUs marked that a test has found to be lost."""
    keys = {outcome.gpu for outcome in outcomes if outcome.cause is Cause.LOST_GPU}
    if not keys:
        return machine
    lost = [device.index for device in machine.devices if backend.key(device.index) in keys]
    return machine.with_trait(LOST, lost)


def mask_line(backend: Backend, machine: Topology, indices: Sequence[int]) -> str:
    """The VARIABLE=value that leaves exactly these devices visible."""
    if not isinstance(backend, NativeBackend):
        raise PeerError(f"no variable is known that hides the devices of {backend.source}")
    devices = {device.index: device for device in machine.devices}
    handles = [backend.handles[index] for index in indices]
    return "=".join(backend.vendor.masking.mask_for(handles, [devices[index] for index in indices]))


def _working(machine: Topology) -> list[int]:
    return sorted(device.index for device in machine.devices if not machine.is_lost(device.index))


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
    usable = {p: k for p, k in machine.links().items() if k.access and p not in avoided}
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
