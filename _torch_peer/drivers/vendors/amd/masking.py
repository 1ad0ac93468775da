"""HIP's three masks, and the kernel driver's order of GPUs, which they index."""

import functools
import itertools
import operator
import os
from collections.abc import Sequence

from _torch_peer.drivers.interface.masking import Changes, Masking
from _torch_peer.drivers.vendors.amd import kfd
from _torch_peer.errors import DriverError, InvalidDeviceError
from _torch_peer.model.topology import Device
from _torch_peer.support import log


class AmdMasking(Masking):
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

    def has_physical_gpus(self) -> bool:
        return bool(kfd.gpus())

    def physical_keys(self, physical_ids: Sequence[int]) -> list[str]:
        return [node.pci_address for node in _physical_nodes(physical_ids)]

    def all_on_fast_links(self, physical_ids: Sequence[int]) -> bool:
        """All in one hive, however many hops apart, which is what vLLM and SGLang ask."""
        pairs = itertools.permutations(_physical_nodes(physical_ids), 2)
        edges = (a.edges.get(b.number) for a, b in pairs)
        return all(e and e.type == kfd.XGMI and not e.flags & kfd.NO_PEER_DMA for e in edges)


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
