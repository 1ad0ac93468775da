"""What a group agrees on. Time and memory grow with the ranks, not with their pairs."""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from _torch_peer.drivers import vendors
from _torch_peer.errors import PeerError
from _torch_peer.model.topology import Link, all_fast


class Cell(NamedTuple):
    """A link, with a reason for a yes too."""

    access: bool
    reason: str
    #: None if the rank cannot see that GPU at all.
    kind: str | None = None
    atomics: bool | None = None
    links: int | None = None
    pcie_path: str | None = None
    bandwidth: float | None = None
    is_vetoed: bool = False

    @property
    def claimed(self) -> bool:
        return self.access or self.is_vetoed


class Summary(NamedTuple):
    """What a rank tells all others. It names no host and no GPU, so like hosts send the same."""

    device_type: str
    vendor: str | None
    #: How far back the previous rank of its host is, or 0 for the first.
    host_step: int
    #: Its GPU's number among those that the host's ranks use, and its link to each of them.
    gpu: int
    row: Sequence[Cell | None]
    #: Likewise for its fabric, and for the part of that in which handles are taken to work.
    fabric_step: int | None = None
    domain_step: int | None = None
    #: What keeps its GPU off the fabric, as the rest of a sentence about the GPU.
    fabric_problem: str | None = None
    #: Why its fabric is untested, if it is, and what refusal split that fabric, if one did.
    fabric_doubt: str | None = None
    fabric_split: str | None = None
    #: Whether it shares its GPU only because the ranks left the choice to the current device.
    is_unset: bool = False
    #: The causes and reasons of the tests that could not run.
    untested: Sequence[tuple[str, str]] = ()

    @property
    def has_veto(self) -> bool:
        is_cut_off = self.fabric_step is not None and (self.fabric_problem or self.fabric_split)
        return bool(is_cut_off) or any(cell and cell.is_vetoed for cell in self.row)

    @staticmethod
    def from_json(fields: Any) -> "Summary":
        summary = Summary(*fields)
        return summary._replace(row=[cell and Cell(*cell) for cell in summary.row])


_SAME_GPU = Cell(True, "the ranks share one GPU", "same_card")


class GroupTopology:
    """Peer access between the ranks of a group. It is the same on every rank.

    Attributes:
        all_peers: whether every rank can reach every other.
        fully_connected: whether they can, and none needs PCIe for it. None if a link is unknown.
        islands: the ranks, split greedily in rank order into groups that all reach each other.
    """

    def __init__(self, summaries: Sequence[Summary]) -> None:
        self._summaries = tuple(summaries)
        # Each is named by its first rank.
        self._hosts = _firsts(summary.host_step for summary in summaries)
        self._fabrics = _firsts(summary.fabric_step for summary in summaries)
        self._domains = _firsts(summary.domain_step for summary in summaries)
        self.islands: tuple[tuple[int, ...], ...] = self._find_islands()
        self.all_peers: bool = len(self.islands) == 1
        self.fully_connected: bool | None = self.all_peers and all_fast(
            self.link(rank, peer)
            for ranks in self._ranks_by_host()
            for rank in ranks
            for peer in ranks
        )

    def can_access(self, rank: int, peer: int) -> bool:
        """Whether code on ``rank``'s GPU can reach memory on ``peer``'s. Ranks are the group's."""
        return self._cell(self._checked(rank), self._checked(peer)).access

    def reason(self, rank: int, peer: int) -> str:
        """Why ``can_access(rank, peer)`` is what it is."""
        return self._cell(self._checked(rank), self._checked(peer)).reason

    def link(self, rank: int, peer: int) -> Link:
        """The link from ``rank``'s GPU to ``peer``'s. Its access is that of ``can_access``."""
        cell = self._cell(self._checked(rank), self._checked(peer))
        path = cell.kind or "unknown", cell.links, cell.pcie_path
        if cell.access:
            return Link(True, cell.atomics, *path, None, cell.bandwidth)
        return Link(False, False, *path, cell.reason, _is_vetoed=cell.is_vetoed)

    def same_host(self, rank: int, peer: int) -> bool:
        return self._hosts[self._checked(rank)] == self._hosts[self._checked(peer)]

    def same_fabric(self, rank: int, peer: int) -> bool:
        """Whether both GPUs are in one working multi-node NVLink domain, on any hosts."""
        ours, theirs = (self._domains[self._checked(r)] for r in (rank, peer))
        return ours is not None and ours == theirs

    @property
    def size(self) -> int:
        """How many ranks the group has."""
        return len(self._summaries)

    def vendor(self, rank: int) -> str | None:
        """Who made a rank's GPU. None unless one of our own back ends answers for it."""
        return self._summaries[self._checked(rank)].vendor

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, GroupTopology):
            return NotImplemented
        return self._summaries == other._summaries

    def __hash__(self) -> int:
        return hash(self.islands)

    def __repr__(self) -> str:
        return (
            f"<GroupTopology of {len(self._summaries)} ranks: all_peers={self.all_peers}, "
            f"fully_connected={self.fully_connected}, {len(self.islands)} islands>"
        )

    def first_veto(self) -> tuple[int, int] | None:
        """Two ranks between which the drivers claim access in vain."""
        for rank, summary in enumerate(self._summaries):
            for peer in range(len(self._summaries)) if summary.has_veto else ():
                if self._cell(rank, peer).is_vetoed:
                    return rank, peer
        return None

    def _checked(self, rank: int) -> int:
        if isinstance(rank, bool):
            raise TypeError(f"a rank must be an int, not {rank!r}")
        if not 0 <= operator.index(rank) < len(self._summaries):
            raise PeerError(f"rank {rank} is not in this group of {len(self._summaries)} ranks")
        return operator.index(rank)

    def _cell(self, rank: int, peer: int) -> Cell:
        ours, theirs = self._summaries[rank], self._summaries[peer]
        if ours.device_type != theirs.device_type:
            return Cell(False, f"{ours.device_type} and {theirs.device_type} cannot be peers")
        if self._hosts[rank] != self._hosts[peer]:
            return self._over_fabric(rank, peer, "the ranks are on different hosts")
        cell = ours.row[theirs.gpu] or _SAME_GPU
        is_on_fabric = ours.fabric_step is not None and self._fabrics[rank] == self._fabrics[peer]
        if cell.kind is None and is_on_fabric:
            return self._over_fabric(rank, peer, "the ranks cannot see each other's GPUs")
        return cell

    def _over_fabric(self, rank: int, peer: int, apart: str) -> Cell:
        ours, theirs = self._summaries[rank], self._summaries[peer]
        vendor = vendors.BY_NAME.get(ours.vendor or "")
        if not vendor or not (terms := vendor.links.fabric):
            return Cell(False, apart)
        if self._domains[rank] is not None and self._domains[rank] == self._domains[peer]:
            doubt = ours.fabric_doubt or theirs.fabric_doubt
            tested = (
                f"this pair is untested: {doubt}" if doubt else "fabric test: both GPUs verified"
            )
            reason = f"the GPUs share an {terms.name}, reached by fabric handles; {tested}"
            return Cell(True, reason, terms.link_kind)
        reason = f"{apart}, with no shared {terms.name} that is known to work"
        is_claimed = ours.fabric_step is not None and self._fabrics[rank] == self._fabrics[peer]
        for end, summary in ((rank, ours), (peer, theirs)):
            if summary.fabric_problem:
                reason += f": the GPU of rank {end} {summary.fabric_problem}"
                return Cell(False, reason, is_vetoed=is_claimed)
        if ours.fabric_step is None or theirs.fabric_step is None:
            return Cell(False, reason)
        if self._fabrics[rank] != self._fabrics[peer]:
            return Cell(False, f"{apart}, with separate {terms.name}s")
        split = f"in different parts of one {terms.name}: {ours.fabric_split}. {terms.split_advice}"
        reason = f"{apart}, and the fabric test found them {split}"
        return Cell(False, reason, terms.link_kind, is_vetoed=True)

    def _ranks_by_host(self) -> Iterable[list[int]]:
        hosts = defaultdict(list)
        for rank, host in enumerate(self._hosts):
            hosts[host].append(rank)
        return hosts.values()

    def _find_islands(self) -> tuple[tuple[int, ...], ...]:
        islands: list[_Island] = []
        # A rank can join only an island that has a rank of its host, or began in its domain.
        by_host: dict[int | None, set[int]] = defaultdict(set)
        by_domain: dict[int | None, set[int]] = defaultdict(set)
        for rank, (host, domain) in enumerate(zip(self._hosts, self._domains, strict=True)):
            for number in sorted(by_host[host] | by_domain[domain]):
                if self._may_join(rank, islands[number]):
                    break
            else:
                number = len(islands)
                islands.append(_Island([], defaultdict(list), Counter()))
                if domain is not None:
                    by_domain[domain].add(number)
            islands[number].ranks.append(rank)
            islands[number].by_host[host].append(rank)
            islands[number].domains[domain] += 1
            by_host[host].add(number)
        return tuple(tuple(island.ranks) for island in islands)

    def _may_join(self, rank: int, island: "_Island") -> bool:
        domain = self._domains[rank]
        near = island.by_host.get(self._hosts[rank], [])
        far = len(island.ranks) - len(near)
        if far:
            near_in_domain = sum(self._domains[peer] == domain for peer in near)
            if domain is None or island.domains[domain] - near_in_domain < far:
                return False
        return all(self._cell(rank, peer).access and self._cell(peer, rank).access for peer in near)


class _Island(NamedTuple):
    ranks: list[int]
    by_host: dict[int | None, list[int]]
    domains: Counter[int | None]


def step_back(rank: int, ranks: Iterable[int]) -> int:
    """How far back the previous of these ranks is, or 0 for the first."""
    return rank - max((other for other in ranks if other < rank), default=rank)


def _firsts(steps: Iterable[int | None]) -> list[int | None]:
    firsts: list[int | None] = []
    for rank, step in enumerate(steps):
        firsts.append(None if step is None else firsts[rank - step] if step else rank)
    return firsts
