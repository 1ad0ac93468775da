"""The best clique of a size: by its lightest edge, its sum, its nodes, and then its vertices."""

import bisect
import itertools
from collections import Counter
from collections.abc import Hashable, Sequence

from _torch_peer.selection.cliques import clique_of, colouring, members
from _torch_peer.support import log

#: None where there is no edge.
Weights = Sequence[Sequence[int | None]]

#: Up to so many vertices, the search always runs to its end.
_EXACT_VERTICES = 16
#: Beyond that, it weighs at most so many candidates, which takes a few tenths of a second.
_MOST_WORK = 40_000


def graph_of(weights: Weights, least: int = 0) -> list[int]:
    return [
        sum(1 << b for b, w in enumerate(row) if w is not None and w >= least) for row in weights
    ]


def best_clique(weights: Weights, nodes: Sequence[Hashable], size: int) -> list[int] | None:
    """Whether there is one, and its lightest edge, are always exact."""
    everyone = (1 << len(nodes)) - 1
    levels = sorted({0, *(w for row in weights for w in row if w is not None)})

    def is_too_high(least: int) -> bool:
        return clique_of(graph_of(weights, least), size, everyone) is None

    if is_too_high(0):
        return None
    least = levels[bisect.bisect_left(levels, True, key=is_too_high) - 1]
    return _Search(weights, least, nodes, size).run()


class _Search:
    """Branch and bound, which meets the sets in the order of their vertices."""

    def __init__(self, weights: Weights, least: int, nodes: Sequence[Hashable], size: int) -> None:
        self._graph = graph_of(weights, least)
        self._weights = [[w if w is not None and w >= least else 0 for w in row] for row in weights]
        self._nodes, self._size = nodes, size
        self._everyone = (1 << len(nodes)) - 1
        self._work_left = _MOST_WORK if len(nodes) > _EXACT_VERTICES else float("inf")
        #: For each vertex, its neighbours by the weight of their edge, heaviest first.
        self._by_weight: list[list[tuple[int, int]]] = []
        for row in self._weights:
            grouped: Counter[int] = Counter()
            for peer, weight in enumerate(row):
                grouped[weight] |= 1 << peer
            self._by_weight.append(sorted(grouped.items(), reverse=True))
        self._twins = [1 << vertex for vertex in range(len(nodes))]
        for a, b in itertools.combinations(range(len(nodes)), 2):
            if self._are_twins(a, b):
                self._twins[a] |= 1 << b
        self._best = self._rank(list(members(clique_of(self._graph, size, self._everyone) or 0)))

    def run(self) -> list[int]:
        starts = self._everyone
        while starts:  # good sets first, so that the bounds bite
            start = next(members(starts))
            self._grow_greedily(start)
            starts &= ~self._twins[start]
        self._extend([], 0, [0] * len(self._nodes), self._everyone)
        if self._work_left < 0:
            log.debug("The search for the best sum was cut short, as the links are too irregular")
        return self._best[2]

    def _are_twins(self, a: int, b: int) -> bool:
        """Whether the two can change places. Then no best set has the later without the earlier."""
        swapped = list(self._weights[b])
        swapped[a], swapped[b] = swapped[b], swapped[a]
        alike = not (self._graph[a] ^ self._graph[b]) & ~(1 << a | 1 << b)
        return alike and self._nodes[a] == self._nodes[b] and swapped == self._weights[a]

    def _rank(self, chosen: list[int]) -> tuple[int, int, list[int]]:
        """The least is the best."""
        total = sum(self._weights[a][b] for a, b in itertools.combinations(chosen, 2))
        return -total, len({self._nodes[vertex] for vertex in chosen}), sorted(chosen)

    def _grow_greedily(self, start: int) -> None:
        chosen, gains, candidates = [start], self._weights[start], self._graph[start]
        while candidates and len(chosen) < self._size:
            used = {self._nodes[vertex] for vertex in chosen}
            _, _, vertex = min(
                (-gains[v], self._nodes[v] not in used, v) for v in members(candidates)
            )
            chosen.append(vertex)
            gains = [sum(both) for both in zip(gains, self._weights[vertex], strict=True)]
            candidates &= self._graph[vertex]
        if len(chosen) == self._size:
            self._best = min(self._best, self._rank(chosen))

    def _extend(self, chosen: list[int], total: int, gains: list[int], candidates: int) -> None:
        if len(chosen) == self._size:
            self._best = min(self._best, self._rank(chosen))
            return
        while self._may_improve(chosen, total, gains, candidates):
            vertex = next(members(candidates))
            more = [sum(both) for both in zip(gains, self._weights[vertex], strict=True)]
            self._extend(
                [*chosen, vertex], total + gains[vertex], more, candidates & self._graph[vertex]
            )
            candidates &= ~self._twins[vertex]

    def _may_improve(
        self, chosen: list[int], total: int, gains: list[int], candidates: int
    ) -> bool:
        missing = self._size - len(chosen)
        self._work_left -= candidates.bit_count() + 8
        if self._work_left < 0 or not candidates:
            return False
        coloured = colouring(self._graph, candidates)
        if coloured[-1][1] < missing:
            return False
        # Twice the most that each colour can add. An edge between candidates counts at both ends.
        most: dict[int, int] = {}
        for vertex, colour in coloured:
            hope = 2 * gains[vertex] + self._heaviest(vertex, candidates, missing - 1)
            most[colour] = max(hope, most.get(colour, 0))
        bound = total + sum(sorted(most.values())[-missing:]) // 2
        if -bound != self._best[0]:
            return -bound < self._best[0]
        earliest = [*chosen, *itertools.islice(members(candidates), missing)]
        return (self._fewest_nodes(chosen, candidates), earliest) < self._best[1:]

    def _heaviest(self, vertex: int, candidates: int, edges: int) -> int:
        total = 0
        for weight, peers in self._by_weight[vertex]:
            taken = (peers & candidates).bit_count()
            if taken >= edges:
                return total + weight * edges
            total, edges = total + weight * taken, edges - taken
        return total

    def _fewest_nodes(self, chosen: list[int], candidates: int) -> int:
        used = {self._nodes[vertex] for vertex in chosen}
        room = Counter(self._nodes[vertex] for vertex in members(candidates))
        at_hand = len(chosen) + sum(room.pop(node, 0) for node in used)
        sizes = itertools.accumulate(sorted(room.values(), reverse=True), initial=at_hand)
        return len(used) + sum(size < self._size for size in sizes)
