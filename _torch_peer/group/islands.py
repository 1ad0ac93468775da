"""Splits a group's ranks into islands, within which all ranks reach each other both ways.

The result is that of `model.topology.islands`, which asks about every pair. Here only the pairs
within a host are asked about, as ranks of different hosts are peers just if they share a domain.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

#: Finds out whether two ranks of one host reach each other both ways.
ArePeers = Callable[[int, int], bool]


def find_islands(
    hosts: Sequence[int | None], domains: Sequence[int | None], are_peers: ArePeers
) -> tuple[tuple[int, ...], ...]:
    """Puts each rank in turn on the first island that it may join, or else on a new one.

    Args:
        hosts: each rank's host.
        domains: each rank's fabric domain, or None if it has none.
        are_peers: asked only about ranks of one host.
    """
    islands: list[_Island] = []
    # A rank can join only an island that has a rank of its host, or began in its domain.
    numbers_by_host: dict[int | None, set[int]] = defaultdict(set)
    numbers_by_domain: dict[int | None, set[int]] = defaultdict(set)
    for rank, (host, domain) in enumerate(zip(hosts, domains, strict=True)):
        candidates = numbers_by_host[host] | numbers_by_domain[domain]
        for number in sorted(candidates):
            if islands[number].admits(rank, are_peers):
                break
        else:
            number = len(islands)
            islands.append(_Island(hosts, domains))
            if domain is not None:
                numbers_by_domain[domain].add(number)
        islands[number].add(rank)
        numbers_by_host[host].add(number)
    return tuple(tuple(island.ranks) for island in islands)


class _Island:
    """Some ranks, indexed by host and counted by domain."""

    def __init__(self, hosts: Sequence[int | None], domains: Sequence[int | None]) -> None:
        self.ranks: list[int] = []
        self._hosts = hosts
        self._domains = domains
        self._ranks_by_host: dict[int | None, list[int]] = defaultdict(list)
        self._count_by_domain: Counter[int | None] = Counter()

    def add(self, rank: int) -> None:
        self.ranks.append(rank)
        self._ranks_by_host[self._hosts[rank]].append(rank)
        self._count_by_domain[self._domains[rank]] += 1

    def admits(self, rank: int, are_peers: ArePeers) -> bool:
        near = self._ranks_by_host.get(self._hosts[rank], [])
        far_count = len(self.ranks) - len(near)
        if far_count:
            # The ranks of other hosts must all be in this rank's domain.
            domain = self._domains[rank]
            if domain is None:
                return False
            near_in_domain = sum(self._domains[peer] == domain for peer in near)
            far_in_domain = self._count_by_domain[domain] - near_in_domain
            if far_in_domain < far_count:
                return False
        return all(are_peers(rank, peer) for peer in near)
