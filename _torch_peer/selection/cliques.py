"""Sets whose members all join each other. A set of vertices is an int, with one bit for each."""

from collections.abc import Iterator, Sequence

#: For each vertex, its neighbours.
Graph = Sequence[int]


def members(vertices: int) -> Iterator[int]:
    while vertices:
        yield (vertices & -vertices).bit_length() - 1
        vertices &= vertices - 1


def colouring(graph: Graph, vertices: int) -> list[tuple[int, int]]:
    """(vertex, colour) in rising colour, from 1. A clique has at most one vertex of each colour."""
    coloured, colour = [], 0
    while vertices:
        colour, free = colour + 1, vertices
        while free:
            bit = free & -free
            vertex = bit.bit_length() - 1
            coloured.append((vertex, colour))
            vertices ^= bit
            free &= ~(bit | graph[vertex])
    return coloured


def clique_of(graph: Graph, size: int, among: int) -> int | None:
    """Any clique of so many vertices, if there is one."""
    if size == 0:
        return 0
    for vertex, colour in reversed(colouring(graph, among)):
        if colour < size:
            break
        rest = clique_of(graph, size - 1, among & graph[vertex])
        if rest is not None:
            return rest | 1 << vertex
        among ^= 1 << vertex
    return None


def largest_size(graph: Graph, among: int) -> int:
    size = 0
    while clique_of(graph, size + 1, among) is not None:
        size += 1
    return size
