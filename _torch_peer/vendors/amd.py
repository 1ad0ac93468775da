"""AMD: HIP, and the kernel driver's sysfs for the wiring."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from .. import _C, log, sysfs
from ..errors import DriverError, InvalidDeviceError, MachineFileError
from ..vendor import (
    LOST,
    Changes,
    Collectives,
    ErrorCount,
    FastLink,
    Identity,
    Route,
    TransferSetUp,
    Vendor,
    Wiring,
    if_offered,
    normal_pci_address,
)
from . import kfd

if TYPE_CHECKING:
    from ..model import Device, Link, Topology

_NO_UUID = b"XX".ljust(16, b"\0")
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


def _torch_has_loaded_hip() -> bool:
    try:
        return bool(ctypes.CDLL("libc10_hip.so", os.RTLD_NOLOAD | os.RTLD_LAZY))
    except OSError:
        return False


def _card(pci_address: str | None) -> str | None:
    """A partition's number takes the place of the PCI function."""
    return pci_address and pci_address.rpartition(".")[0]


def _card_address(pci_address: str) -> str:
    return f"{_card(pci_address)}.0"


class Amd(Vendor):
    name = "amd"
    device_type = "cuda"
    torch_build = "hip"
    masks = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    kernel_modules = ("amdgpu",)
    transfer_variables = (
        "HSA_ENABLE_IPC_MODE_LEGACY",
        "HSA_FORCE_FINE_GRAIN_PCIE",
        "HSA_ENABLE_SDMA",
    )
    fast_links = _FAST_LINKS
    refusals = _REFUSALS
    own_bridge_makers = (0x1002, 0x1022)
    collectives = Collectives(
        "RCCL", ("LOC", "XGMI", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS")
    )
    enabling_leaves_traces = True  # it maps memory into peers, and disabling unmaps none
    uuid_pattern = "GPU-[0-9a-f]{16}"
    transfer = TransferSetUp(
        "ipc_open",
        "opening the owner's memory by IPC",
        ("copy", "kernel"),
        # HIP maps memory without a link, and fails to on hosts where copies work.
        mapping_tries_link=False,
    )

    def serves(self, torch_version: Mapping[str, object]) -> bool:
        # A second copy of HIP beside torch's would break torch.
        return (
            _torch_has_loaded_hip() if torch_version.get("hip") else not torch_version.get("cuda")
        )

    def helper_variables(self) -> Changes:
        variables: Changes = {"HSA_DISABLE_COREDUMP_ON_EXCEPTION": "1"}
        with suppress(DriverError):
            if _torch_has_loaded_hip():
                variables["_TORCH_PEER_HIP"] = _C.library_path(self.name)
        return variables

    def expose(
        self, own: str, printed_names: Sequence[str], visible_under: Changes | None
    ) -> Changes:
        # Its own GPU alone: HIP maps an import into each visible GPU that reaches the importer, and
        # fails if one of those cannot reach the owner.
        return self.unmask() | {"HIP_VISIBLE_DEVICES": _positions([own], kfd.gpus())}

    def expose_for_timing(self, printed_names: Sequence[str], visible_under: Changes) -> Changes:
        # A copy engine stops at about 50 GB/s on MI250X, whatever the link. Copy kernels do not.
        mask = _positions(printed_names, kfd.gpus())
        by_kernels = {"HSA_ENABLE_PEER_SDMA": "0", "HSA_ENABLE_SDMA_GANG": "0"}
        return self.unmask() | by_kernels | {"HIP_VISIBLE_DEVICES": mask}

    def mask_for(self, handles: Sequence[int], devices: Sequence[Device]) -> tuple[str, str]:
        value = _positions([device.pci_address for device in devices], kfd.gpus_under_rocr_mask())
        if value is None:
            raise DriverError(f"{kfd.NODES} does not list the GPUs that HIP does")
        # HIP takes the first that is set.
        names = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
        in_force = [name for name in names if os.environ.get(name)]
        if len(in_force) > 1:
            _advise_once(f"With the new {names[0]}, unset {names[1]}: frameworks want them equal")
        return (in_force or names)[0], value

    def card_address(self, pci_address: str) -> str:
        return _card_address(pci_address)

    def driver_version(self, identity: str) -> str:
        major, rest = divmod(int(identity.split()[0]), 10**7)
        return f"HIP {major}.{rest // 10**5}.{rest % 10**5}"

    # The bytes are already text: the card's unique id in hex.
    def uuid_text(self, uuid: bytes) -> str | None:
        return None if uuid.startswith(b"XX") else "GPU-" + uuid.decode("ascii", "replace")

    def uuid_bytes(self, text: str | None) -> bytes:
        return text.removeprefix("GPU-").encode() if text else _NO_UUID

    def key(self, handle: int) -> str | None:
        # Many cards have no UUID, and the partitions of a card share one.
        return if_offered(lambda: normal_pci_address(_C.pci_address(self.name, handle)))

    def has_atomics(self, handle: int, peer: int) -> bool:
        if not super().has_atomics(handle, peer):
            return False
        # HIP says yes if either width works.
        edge = _edge_between(self.key(handle), self.key(peer))
        return not (edge and edge.flags & (kfd.NO_32_BIT_ATOMICS | kfd.NO_64_BIT_ATOMICS))

    @contextmanager
    def wiring(self, identities: Mapping[int, Identity]) -> Iterator[Wiring]:
        yield _KfdWiring(identities)

    def has_physical_gpus(self) -> bool:
        return bool(kfd.gpus())

    def physical_keys(self, physical_ids: Sequence[int]) -> list[str]:
        return [node.pci_address for node in _physical_nodes(physical_ids)]

    def all_on_fast_links(self, physical_ids: Sequence[int]) -> bool:
        """All in one hive, however many hops apart, which is what vLLM and SGLang ask."""
        pairs = itertools.permutations(_physical_nodes(physical_ids), 2)
        edges = (a.edges.get(b.number) for a, b in pairs)
        return all(e and e.type == kfd.XGMI and not e.flags & kfd.NO_PEER_DMA for e in edges)

    def default_uuid(self, made_up: bytes) -> str | None:
        return None

    def key_field(self, device: Device) -> tuple[str, object]:
        return "pci_address", device.pci_address

    def check_machine(self, machine: Topology) -> None:
        cards = [_card(device.pci_address) for device in machine.devices]
        for (a, b), link in machine._peer_links().items():
            if link._refusal not in (None, *self.refusals):
                raise MachineFileError(f"the link from {a} to {b} has a refusal that amd lacks")
            if (link.kind == "same_card") != (cards[a] == cards[b]):
                raise MachineFileError(
                    f"the link from {a} to {b} must have the kind same_card if, and only if, the "
                    "two PCI addresses differ in their function alone"
                )


@functools.cache
def _advise_once(message: str) -> None:
    log.logger().warning(message)


def _positions(addresses: Sequence[str | None], nodes: Sequence[kfd.Node]) -> str | None:
    """As a mask would list them."""
    known = {node.pci_address: str(position) for position, node in enumerate(nodes)}
    positions = [known[address] for address in addresses if address in known]
    return ",".join(positions) if len(positions) == len(addresses) else None


def _physical_nodes(physical_ids: Sequence[int]) -> list[kfd.Node]:
    nodes = kfd.gpus_under_rocr_mask()
    if not nodes:
        raise DriverError(f"{kfd.NODES} lists no GPU for this process")
    for physical_id in physical_ids:
        if not 0 <= operator.index(physical_id) < len(nodes):
            raise InvalidDeviceError(f"there is no GPU {physical_id}: HIP counts {len(nodes)}")
    return [nodes[physical_id] for physical_id in physical_ids]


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
        return (LOST,) if key and sysfs.has_left_the_bus(_card_address(key)) else ()

    def error_counts(self, device: int) -> dict[str, ErrorCount]:
        card = _card_address(self.identities[device].key or "")
        read = {
            name: (sysfs.number(card, *place), most) for name, (place, most) in _COUNTERS.items()
        }
        return {name: ErrorCount(n, most) for name, (n, most) in read.items() if n is not None}

    def route(self, device: int, peer: int) -> Route:
        cards = [_card(self.identities[end].key) for end in (device, peer)]
        if cards[0] and cards[0] == cards[1]:
            return Route("same_card")
        a, b = self._nodes[device], self._nodes[peer]
        if a is None or b is None:
            return self.unknown(device, peer, f"{kfd.NODES} does not list them both")
        edge = a.edges.get(b.number) or b.edges.get(a.number)
        if edge is None and not (a.hive and a.hive == b.hive):
            return Route("pcie")
        if edge and edge.type in (kfd.XGMI, kfd.PCIE):
            return (
                Route("xgmi", edge.links, None, edge.bandwidth)
                if edge.type == kfd.XGMI
                else Route("pcie")
            )
        return self.unknown(device, peer, f"the kernel lists their link as {edge}")

    def refusal(self, device: int, peer: int) -> str | None:
        a, b = self._nodes[device], self._nodes[peer]
        if a is None or b is None:
            return None
        edge = a.edges.get(b.number)
        return "unlisted" if edge is None else "no_dma" if edge.flags & kfd.NO_PEER_DMA else None
