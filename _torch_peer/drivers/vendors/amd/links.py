"""XGMI, as the kernel driver shows it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from _torch_peer.drivers import sysfs
from _torch_peer.drivers.interface.links import ErrorCount, FastLink, Links, Wiring
from _torch_peer.drivers.interface.naming import Identity
from _torch_peer.drivers.vendors.amd import kfd
from _torch_peer.drivers.vendors.amd.naming import address_of_card, card_of
from _torch_peer.model.topology import LOST, Link, bare_link

_REFUSALS = {
    "no_dma": "the kernel lists their link as one without peer DMA",
    "unlisted": (
        "the kernel lists no link this way: that needs CONFIG_HSA_AMD_P2P, amdgpu.pcie_p2p=1, a "
        "BAR that covers the owner's memory and lies within the accessor's reach, and a chipset "
        "that Linux allows for peer DMA"
    ),
}
#: Each counter's file and label, and its tolerance. Reading xgmi_error would reset it.
_COUNTERS = {
    "uncorrectable XGMI errors": (("ras/xgmi_wafl_err_count", "ue:"), 0),
    "correctable XGMI errors": (("ras/xgmi_wafl_err_count", "ce:"), 0),
    "PCIe replays": (("pcie_replay_count", ""), 80),
}


def _label(link: Link) -> tuple[str, str, str]:
    if link.count:
        return f"XG{link.count}", "XGn", "n direct XGMI links"
    return "XG", "XG", "XGMI, over several hops or between partitioned cards"


_FAST_LINKS = {
    "xgmi": FastLink(
        _label,
        "look for amdgpu errors in the kernel log, and at 'amd-smi xgmi'",
        # AMD measures 71% of nominal over the four links of a healthy MI250X.
        reference_rate=lambda nominal, count: nominal * (0.85 if count > 1 else 1),
    )
}


class AmdLinks(Links):
    fast_links = _FAST_LINKS
    refusals = _REFUSALS
    own_bridge_makers = (0x1002, 0x1022)

    def has_atomics(self, handle: int, peer: int) -> bool:
        if not super().has_atomics(handle, peer):
            return False
        # HIP says yes if either width works.
        edge = _edge_between(self.vendor.naming.key(handle), self.vendor.naming.key(peer))
        return not (edge and edge.flags & (kfd.NO_32_BIT_ATOMICS | kfd.NO_64_BIT_ATOMICS))

    @contextmanager
    def wiring(self, identities: Mapping[int, Identity]) -> Iterator[Wiring]:
        yield _KfdWiring(identities)


# The kernel's links do not change while HIP runs.
_known_nodes: dict[str | None, kfd.Node] = {}


def _edge_between(address: str | None, peer_address: str | None) -> kfd.Edge | None:
    if address not in _known_nodes:
        _known_nodes.update({node.pci_address: node for node in kfd.gpus()})
    node, peer = _known_nodes.get(address), _known_nodes.get(peer_address)
    return node.edges.get(peer.number) if node and peer else None


class _KfdWiring(Wiring):
    def __init__(self, identities: Mapping[int, Identity]) -> None:
        super().__init__(identities)
        by_address = {node.pci_address: node for node in kfd.gpus()}
        self._nodes = {i: by_address.get(found.key or "") for i, found in identities.items()}

    def traits(self, device: int) -> tuple[str, ...]:
        # HIP has no error that means this.
        key = self.identities[device].key
        return (LOST,) if key and sysfs.has_left_the_bus(address_of_card(key)) else ()

    def error_counts(self, device: int) -> dict[str, ErrorCount]:
        card = address_of_card(self.identities[device].key or "")
        read = {
            name: (sysfs.number(card, *place), most) for name, (place, most) in _COUNTERS.items()
        }
        return {name: ErrorCount(n, most) for name, (n, most) in read.items() if n is not None}

    def route(self, device: int, peer: int) -> Link:
        cards = [card_of(self.identities[end].key) for end in (device, peer)]
        if cards[0] and cards[0] == cards[1]:
            return bare_link("same_card")
        a, b = self._nodes[device], self._nodes[peer]
        if a is None or b is None:
            return self.unknown(device, peer, f"{kfd.NODES} does not list them both")
        edge = a.edges.get(b.number) or b.edges.get(a.number)
        if edge is None and not (a.hive and a.hive == b.hive):
            return bare_link("pcie")
        if edge and edge.type in (kfd.XGMI, kfd.PCIE):
            return (
                bare_link("xgmi", edge.links, None, edge.bandwidth)
                if edge.type == kfd.XGMI
                else bare_link("pcie")
            )
        return self.unknown(device, peer, f"the kernel lists their link as {edge}")

    def refusal(self, device: int, peer: int) -> str | None:
        a, b = self._nodes[device], self._nodes[peer]
        if a is None or b is None:
            return None
        edge = a.edges.get(b.number)
        return "unlisted" if edge is None else "no_dma" if edge.flags & kfd.NO_PEER_DMA else None
