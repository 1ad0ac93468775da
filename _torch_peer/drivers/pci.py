"""Where cards sit in the PCI tree, and what follows from that."""

import functools
import operator
import re
from collections.abc import Collection, Sequence

from _torch_peer.drivers import sysfs
from _torch_peer.model.topology import PCIE_PATHS, Pcie

#: GB/s one way over sixteen lanes, from generation 1.
_FULL_WIDTH_RATES = (4.0, 8.0, 15.75, 31.5, 63.0, 121.0)


def nominal_rate(link: Pcie | None) -> float | None:
    """By the generation that it can reach, as an idle link runs at a lower one."""
    if link is None or link.max_generation is None or link.width is None:
        return None
    return _FULL_WIDTH_RATES[link.max_generation - 1] * link.width / 16


class Place:
    """A card that sysfs lists."""

    def __init__(self, ancestry: Sequence[str], own_bridge_makers: Collection[int] = ()) -> None:
        self._address = ancestry[-1]
        # Some cards have a switch of their own. Only its outer port shows the link to the slot.
        has_switch = (
            len(ancestry) >= 5 and sysfs.number(ancestry[-3], "vendor") in own_bridge_makers
        )
        self._chain = ancestry[:-2] if has_switch else ancestry
        #: The card's own functions, and the port that it is plugged into.
        self.at_slot = ancestry[len(self._chain) - 2 :]
        self.numa_node = sysfs.number(self._address, "numa_node")

    @functools.cached_property
    def pcie(self) -> Pcie | None:
        return _link(self._chain[-1], self._chain[-2])

    @functools.cached_property
    def _rates(self) -> dict[int, float | None]:
        """Of each link up to the root port, by the position in the chain of its lower end."""
        chain = self._chain
        above = {at: _link(chain[at], chain[at - 1]) for at in range(len(chain) - 3, 0, -2)}
        return {at: nominal_rate(link) for at, link in (above | {len(chain): self.pcie}).items()}

    def cpus(self) -> tuple[int, ...] | None:
        return sysfs.cpus(self._address)

    def _shared_with(self, other: "Place") -> int:
        """Two chains that have parted never meet again."""
        return sum(map(operator.eq, self._chain[:-1], other._chain[:-1]))

    def path_to(self, other: "Place") -> str:
        shared = self._shared_with(other)
        if shared == 0:
            return "NODE" if self.numa_node == other.numa_node else "SYS"
        if shared == 1:
            return "PHB"
        return "PIX" if max(len(self._chain), len(other._chain)) - shared <= 2 else "PXB"

    def bandwidth_to(self, other: "Place") -> float | None:
        """That of the slowest link on the way. A switch's that cannot be read is passed over."""
        if not (nominal_rate(self.pcie) and nominal_rate(other.pcie)):
            return None
        shared = self._shared_with(other)
        hops = (rate for end in (self, other) for at, rate in end._rates.items() if at >= shared)
        return min(filter(None, hops))

    def paths_to(self, nics: dict[str, "Place"]) -> tuple[tuple[str, str], ...]:
        """Nearest first, and then by name, with mlx5_2 before mlx5_10."""

        def order(nic: tuple[str, str]) -> tuple[int, str]:
            return PCIE_PATHS.index(nic[1]), re.sub("[0-9]+", lambda n: n[0].zfill(9), nic[0])

        return tuple(sorted(((name, self.path_to(nic)) for name, nic in nics.items()), key=order))


def place_of(address: str, own_bridge_makers: Collection[int]) -> Place | None:
    ancestry = sysfs.ancestry(address)
    return Place(ancestry, own_bridge_makers) if ancestry else None


def rdma_nics() -> dict[str, Place]:
    return {name: Place(ancestry) for name, ancestry in sysfs.rdma_nics().items()}


def _link(device: str, port: str) -> Pcie | None:
    now = [read(device, "current") for read in (sysfs.link_generation, sysfs.link_width)]
    most = []
    for read, current in zip((sysfs.link_generation, sysfs.link_width), now, strict=True):
        limits = [limit for end in (device, port) if (limit := read(end, "max"))]
        # A virtual machine's made-up port may claim less than the card is seen to do.
        possible = [limit for limit in limits if limit >= (current or 0)]
        most.append(min(possible, default=None))
    return Pcie(now[0], now[1], most[0], most[1]) if any(now + most) else None
