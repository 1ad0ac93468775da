"""Lays out a PCI tree in which a machine's GPUs and NICs have the paths that its file gives."""

import itertools
from typing import NamedTuple

from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.drivers.pci import nominal_rate
from _torch_peer.model.topology import PCIE_PATHS, Device, Pcie, Topology, islands

_LINKS = [Pcie(g, w, g, w) for w in (16, 8, 4, 2, 1, 12, 32) for g in range(1, 7)]


class Slot(NamedTuple):
    #: From the host bridge down to the port that the card is plugged into.
    ancestors: list[str]
    numa_node: int | None


class Layout:
    """Every GPU is under two switches, which it shares as its paths imply."""

    def __init__(self, vendor: Vendor, topology: Topology) -> None:
        self._topology = topology
        # In a domain of their own, so that they hide none of the host's real devices.
        self._addresses = (f"fffe:{n >> 5:02x}:{n & 31:02x}.0" for n in itertools.count())
        self._bridges: dict[tuple[object, ...], str] = {}
        #: The first device of each card, by the card's address.
        self.cards: dict[str, Device] = {}
        for device in topology.devices:
            if device.pci_address:
                self.cards.setdefault(vendor.naming.card_address(device.pci_address), device)
        #: The link above a switch's upstream port, where the file implies one.
        self.uplinks: dict[str, Pcie] = {}
        nodes, host_bridges, outer, inner = map(self._groups, ("NODE", "PHB", "PXB", "PIX"))
        # Where sysfs is the only source of paths, it can tell SYS from NODE only by the nodes.
        needs_nodes = not vendor.links.reports_pcie_paths and any(
            link.pcie_path == "SYS" for link in topology.links().values()
        )
        self.slots: dict[int, Slot] = {}
        for device in self.cards.values():
            at, node = device.index, device.numa_node
            if node is None and needs_nodes:
                node = sorted(set(nodes.values())).index(nodes[at])
            ancestors = [f"pcifffe:{host_bridges[at][0]:02x}"]
            for group in outer[at], inner[at]:
                ancestors.append(self._bridge(*ancestors, group))
                ancestors.append(self._bridge(*ancestors))
                self._set_uplink(ancestors[-1], group)
            self.slots[at] = Slot([*ancestors, self._bridge(*ancestors, at)], node)

    def new_address(self) -> str:
        return next(self._addresses)

    def nics(self) -> dict[str, Slot]:
        """Each is put beside the GPU that is nearest to it."""
        nearest: dict[str, tuple[int, int]] = {}
        for device in self.cards.values():
            for name, path in device.nics or ():
                rival = PCIE_PATHS.index(path), device.index
                nearest[name] = min(rival, nearest.get(name, rival))
        spare_node = 1 + max((slot.numa_node or 0 for slot in self.slots.values()), default=0)
        slots = {}
        for name, (distance, index) in nearest.items():
            ancestors, node = self.slots[index]
            shared = ancestors[: (5, 3, 1, 0, 0)[distance]] or ["pcifffe:ff"]
            is_far = PCIE_PATHS[distance] == "SYS"
            slots[name] = Slot([*shared, self.new_address()], spare_node if is_far else node)
        return slots

    def _bridge(self, *place: object) -> str:
        return self._bridges.get(place) or self._bridges.setdefault(place, self.new_address())

    def _groups(self, farthest: str) -> dict[int, tuple[int, ...]]:
        near = PCIE_PATHS[: PCIE_PATHS.index(farthest) + 1]
        cards = [device.index for device in self.cards.values()]
        groups = islands(cards, lambda a, b: self._topology.link(a, b).pcie_path in near)
        return {member: tuple(group) for group in groups for member in group}

    def _set_uplink(self, port: str, members: tuple[int, ...]) -> None:
        rows = (self._topology.links_from(member).items() for member in members)
        leaving = [link for row in rows for peer, link in row if peer not in members]
        rates = [link.bandwidth or 0 for link in leaving if link.kind == "pcie" and link.access]
        if rates and all(rates):
            self.uplinks[port] = min(_LINKS, key=lambda k: abs((nominal_rate(k) or 0) - max(rates)))
