"""Finds cliques: sets of vertices that all join each other.

For speed, a set of vertices is an int with one bit for each. So `a & b` is an intersection,
`a & ~b` a difference, and `a & -a` the set of the lowest vertex alone.
"""

from collections.abc import Iterator, Sequence

#: For each vertex, the set of its neighbours.
Graph = Sequence[int]


def all_vertices(graph: Graph) -> int:
    """Returns the set of all the graph's vertices."""
    return (1 << len(graph)) - 1


def members(vertices: int) -> Iterator[int]:
    """Yields the vertices of a set, lowest first."""
    while vertices:
        lowest = vertices & -vertices
        yield lowest.bit_length() - 1
        vertices ^= lowest


def colouring(graph: Graph, vertices: int) -> list[tuple[int, int]]:
    """Colours a set greedily, so that no neighbours share a colour.

    It returns (vertex, colour) in rising colour, from 1. A clique has at most one vertex of each
    colour, so the number of colours bounds its size.
    """
    coloured = []
    colour = 0
    uncoloured = vertices
    while uncoloured:
        colour += 1
        eligible = uncoloured
        while eligible:
            lowest = eligible & -eligible
            vertex = lowest.bit_length() - 1
            coloured.append((vertex, colour))
            uncoloured ^= lowest
            eligible &= ~(lowest | graph[vertex])
    return coloured


def clique_of(graph: Graph, size: int, among: int) -> int | None:
    """Returns any clique of `size` vertices within the set `among`, or None if there is none."""
    if size == 0:
        return 0
    for vertex, colour in reversed(colouring(graph, among)):
        if colour < size:  # the vertices that are left have too few colours
            break
        rest = clique_of(graph, size - 1, among & graph[vertex])
        if rest is not None:
            return rest | (1 << vertex)
        among ^= 1 << vertex
    return None


def largest_size(graph: Graph) -> int:
    """Returns the size of the largest clique."""
    size = 0
    while clique_of(graph, size + 1, all_vertices(graph)) is not None:
        size += 1
    return size
