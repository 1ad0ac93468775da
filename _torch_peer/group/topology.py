"""Joins the ranks' reports. Time and memory grow with the ranks, not with their pairs."""

import operator
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import vendors
from ..errors import PeerError
from ..model import all_fast
from ..verify.cache import KeyPair
from ..verify.rules import Finding, Remedies, verdict_of

#: Peer key to (access, kind, reason). The kind is None if the rank cannot see that GPU at all.
Row = dict[str, tuple[bool, str | None, str]]
#: By host, accessor and owner.
Tested = dict[tuple[str, str, str], Finding]


class Member(NamedTuple):
    host: str
    device_type: str
    key: str
    fabric: str | None
    verify: bool
    vendor: str | None = None
    pci_address: str | None = None
    #: What is wrong with its fabric, as the rest of a sentence about the GPU.
    fabric_problem: str | None = None
    #: Whether its GPU is only the current one of several.
    had_other_choices: bool = False

    @staticmethod
    def from_report(rank: int, report: Any) -> "Member":
        try:
            return Member(*(report[name] for name in Member._fields))
        except (KeyError, TypeError):
            raise PeerError(
                f"rank {rank} is out of step: all ranks must call group_topology equally often, "
                "with the same release of torch_peer"
            ) from None


class GroupTopology:
    """Peer access between the ranks of a group. It is the same on every rank.

    Attributes:
        all_peers: whether every rank can reach every other.
        fully_connected: whether they can, and none needs PCIe for it. None if a link is unknown.
        islands: the ranks, split greedily in rank order into groups that all reach each other.
    """

    def __init__(self, members: Sequence[Member], rows: Sequence[Row]) -> None:
        self._members = tuple(members)
        self._rows = tuple(rows)
        self.islands: tuple[tuple[int, ...], ...] = self._find_islands()
        self.all_peers: bool = len(self.islands) == 1
        self.fully_connected: bool | None = self.all_peers and all_fast(
            self._link(rank, peer)[:2]
            for ranks in _ranks_by_host(members).values()
            for rank in ranks
            for peer in ranks
        )

    def can_access(self, rank: int, peer: int) -> bool:
        """Whether code on ``rank``'s GPU can reach memory on ``peer``'s. Ranks are the group's."""
        return self._link(self._checked(rank), self._checked(peer))[0]

    def reason(self, rank: int, peer: int) -> str:
        """Why ``can_access(rank, peer)`` is what it is."""
        return self._link(self._checked(rank), self._checked(peer))[2]

    def same_host(self, rank: int, peer: int) -> bool:
        return self._members[self._checked(rank)].host == self._members[self._checked(peer)].host

    def same_fabric(self, rank: int, peer: int) -> bool:
        """Whether both GPUs are in one working multi-node NVLink domain, on any hosts."""
        ours, theirs = (self._members[self._checked(r)].fabric for r in (rank, peer))
        return ours is not None and ours == theirs

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, GroupTopology):
            return NotImplemented
        return (self._members, self._rows) == (other._members, other._rows)

    def __hash__(self) -> int:
        return hash(self._members)

    def __repr__(self) -> str:
        return (
            f"<GroupTopology of {len(self._members)} ranks: all_peers={self.all_peers}, "
            f"fully_connected={self.fully_connected}, {len(self.islands)} islands>"
        )

    def _checked(self, rank: int) -> int:
        if isinstance(rank, bool):
            raise TypeError(f"a rank must be an int, not {rank!r}")
        if not 0 <= operator.index(rank) < len(self._members):
            raise PeerError(f"rank {rank} is not in this group of {len(self._members)} ranks")
        return operator.index(rank)

    def _link(self, rank: int, peer: int) -> tuple[bool, str, str]:
        ours, theirs = self._members[rank], self._members[peer]
        if ours.device_type != theirs.device_type:
            return False, "unknown", f"{ours.device_type} and {theirs.device_type} cannot be peers"
        on_fabric = ours.fabric is not None and ours.fabric == theirs.fabric
        if ours.host == theirs.host:
            if ours.key == theirs.key:
                return True, "same_card", "the ranks share one GPU"
            access, kind, reason = self._rows[rank][theirs.key]
            if kind is not None or not on_fabric:
                return access, kind or "unknown", reason
        vendor = vendors.BY_NAME.get(ours.vendor or "")
        terms = vendor.fabric if vendor else None
        if terms is None:
            return False, "unknown", "the ranks are on different hosts"
        if on_fabric:
            return (
                True,
                terms.link_kind,
                f"the GPUs share an {terms.name}, reached by fabric handles",
            )
        if ours.fabric is not None and theirs.fabric is not None:
            return (
                False,
                "unknown",
                f"the ranks are on different hosts, with separate {terms.name}s",
            )
        reason = (
            f"the ranks are on different hosts, with no shared {terms.name} that is known to work"
        )
        for end, member in ((rank, ours), (peer, theirs)):
            if member.fabric_problem:
                return False, "unknown", f"{reason}: the GPU of rank {end} {member.fabric_problem}"
        return False, "unknown", reason

    def _find_islands(self) -> tuple[tuple[int, ...], ...]:
        islands: list[_Island] = []
        # A rank can join only an island that has a rank of its host, or began on its fabric.
        by_host: dict[str, set[int]] = defaultdict(set)
        by_fabric: dict[str | None, set[int]] = defaultdict(set)
        for rank, member in enumerate(self._members):
            for number in sorted(by_host[member.host] | by_fabric[member.fabric]):
                if self._may_join(rank, islands[number]):
                    break
            else:
                number = len(islands)
                islands.append(_Island([], defaultdict(list), Counter()))
                if member.fabric is not None:
                    by_fabric[member.fabric].add(number)
            islands[number].ranks.append(rank)
            islands[number].by_host[member.host].append(rank)
            islands[number].fabrics[member.fabric] += 1
            by_host[member.host].add(number)
        return tuple(tuple(island.ranks) for island in islands)

    def _may_join(self, rank: int, island: "_Island") -> bool:
        member = self._members[rank]
        near = island.by_host.get(member.host, [])
        far = len(island.ranks) - len(near)
        if far:
            near_on_fabric = sum(self._members[peer].fabric == member.fabric for peer in near)
            if member.fabric is None or island.fabrics[member.fabric] - near_on_fabric < far:
                return False
        return all(self._link(rank, peer)[0] and self._link(peer, rank)[0] for peer in near)


class _Island(NamedTuple):
    ranks: list[int]
    by_host: dict[str, list[int]]
    fabrics: Counter[str | None]


def _ranks_by_host(members: Sequence[Member]) -> dict[str, list[int]]:
    hosts = defaultdict(list)
    for rank, member in enumerate(members):
        hosts[member.host].append(rank)
    return hosts


def claimed_pairs(
    members: Sequence[Member], rows: Sequence[Row], ranks: Sequence[int]
) -> list[KeyPair]:
    pairs = ((members[r].key, peer) for r in ranks for peer, link in rows[r].items() if link[0])
    return list(dict.fromkeys(pairs))


def probers(
    members: Sequence[Member], rows: Sequence[Row], ranks: Sequence[int]
) -> dict[int, list[KeyPair]]:
    """Who tests which pairs of one host's ranks: the first that can see both GPUs, masks aside."""
    jobs = defaultdict(list)
    sees = {r: {members[r].key, *(key for key, link in rows[r].items() if link[1])} for r in ranks}
    for pair in claimed_pairs(members, rows, ranks):
        jobs[next(r for r in ranks if sees[r].issuperset(pair))].append(pair)
    return jobs


def strongest(members: Sequence[Member], reports: Sequence[Any]) -> Tested:
    """Each report is a rank's (accessor, owner, finding)s. The newest evidence wins."""
    tested: Tested = {}
    for member, report in zip(members, reports, strict=True):
        for accessor, owner, fields in report:
            finding = Finding.from_json(fields)
            rivals = finding, tested.get((member.host, accessor, owner), finding)
            best = max(rivals, key=lambda rival: (rival.rule.lasts > 0, rival.found_at))
            tested[member.host, accessor, owner] = best
    return tested


def merge(
    members: Sequence[Member], rows: Sequence[Row], tested: Tested, remedies: Remedies
) -> GroupTopology:
    final: list[Row] = []
    for member, row in zip(members, rows, strict=True):
        final.append({})
        for peer, (access, kind, reason) in row.items():
            finding = tested.get((member.host, member.key, peer))
            if access and finding:
                access = not finding.rule.vetoes
                verdict = verdict_of(finding, remedies)
                reason += f"; transfer test: {verdict.status}"
                reason += f": {verdict.reason}" if verdict.reason else ""
            final[-1][peer] = (access, kind, reason)
    return GroupTopology(members, final)
