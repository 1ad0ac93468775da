"""Chooses the best devices of a topology, as the best clique in the graph of its usable links."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.link_kinds import FAST_LINKS
from _torch_peer.errors import NoSuchSetError
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.model.topology import LOST, Link, Topology
from _torch_peer.selection.cliques import largest_size
from _torch_peer.selection.search import Weights, best_clique, graph_of
from _torch_peer.support import ranges
from _torch_peer.support.arguments import Pair


def best_set(topology: Topology, count: int, avoided: Collection[Pair]) -> tuple[int, ...]:
    """Returns, in index order, the best `count` working devices with no `avoided` pair.

    Raises:
        NoSuchSetError: if so many do not all reach each other. It names the largest set.
    """
    working = _working(topology)
    if best := _best_among(topology, working, avoided, count):
        return best

    devices = f"{len(topology.devices)} {topology.device_type} devices"
    problem = f"no {count} of the {devices} all reach each other"
    if avoided:
        problem += ", without the faulty pairs"
    largest = _best_among(topology, working, avoided)
    if not largest:
        raise NoSuchSetError(f"{problem}; none of them works")
    members = ranges.as_text(largest)
    raise NoSuchSetError(f"{problem}; the largest set has {len(largest)}: {members}")


def groups(topology: Topology, avoided: Collection[Pair]) -> list[tuple[int, ...]]:
    """Splits the working devices into the largest set, the largest of the rest, and so on."""
    found = []
    left = _working(topology)
    while left:
        group = _best_among(topology, left, avoided)
        found.append(group)
        left = [index for index in left if index not in group]
    return found


def with_losses(backend: Backend, topology: Topology, outcomes: Iterable[Outcome]) -> Topology:
    """Marks the GPUs that a test has found to be lost, so that they are never chosen."""
    lost_keys = {outcome.gpu for outcome in outcomes if outcome.cause is Cause.LOST_GPU}
    if not lost_keys:
        return topology
    lost = [device.index for device in topology.devices if backend.key(device.index) in lost_keys]
    return topology.with_trait(LOST, lost)


def _working(topology: Topology) -> list[int]:
    return sorted(device.index for device in topology.devices if not topology.is_lost(device.index))


def _best_among(
    topology: Topology, among: Sequence[int], avoided: Collection[Pair], count: int | None = None
) -> tuple[int, ...]:
    """Returns the best set of `count`, which is empty if there is none, or else of the most."""
    weights = _weights(topology, among, avoided)
    if count is None:
        count = largest_size(graph_of(weights))
    numa_nodes = [topology.device(index).numa_node for index in among]
    vertices = best_clique(weights, numa_nodes, count)
    if vertices is None:
        return ()
    return tuple(among[vertex] for vertex in vertices)


def _weights(topology: Topology, among: Sequence[int], avoided: Collection[Pair]) -> Weights:
    """A vertex is a position in `among`. An edge needs both directions, and weighs the slower."""
    usable = {}
    for pair, link in topology.links().items():
        if link.access and pair not in avoided:
            usable[pair] = link
    speeds = _speeds(usable)

    weights: list[list[int | None]] = [[None] * len(among) for _ in among]
    for (row, device), (column, peer) in itertools.permutations(enumerate(among), 2):
        if (device, peer) in speeds and (peer, device) in speeds:
            weights[row][column] = min(speeds[device, peer], speeds[peer, device])
    return weights


def _speeds(links: Mapping[Pair, Link]) -> dict[Pair, int]:
    """Returns MB/s, so that sums are exact. A link with no nominal rate is ranked by its kind."""
    nominal = {pair: round((link.bandwidth or 0) * 1000) for pair, link in links.items()}
    on_pcie = [nominal[pair] for pair, link in links.items() if link.kind == "pcie"]
    above_pcie = max(on_pcie, default=0) + 1
    above_any_two = 2 * max(nominal.values(), default=0) + 3

    speeds = {}
    for pair, link in links.items():
        if nominal[pair]:
            speeds[pair] = nominal[pair]
        elif link.kind == "same_card":
            speeds[pair] = above_any_two
        elif link.kind in FAST_LINKS:
            speeds[pair] = above_pcie
        else:
            speeds[pair] = 0
    return speeds
