"""Which machines NVIDIA's driver could report."""

import itertools

from _torch_peer.drivers.interface.files import Files
from _torch_peer.drivers.interface.naming import DASHED_UUID
from _torch_peer.drivers.vendors.nvidia.naming import is_mig
from _torch_peer.errors import MachineFileError
from _torch_peer.model.topology import Topology

MAX_LINKS = 36


class NvidiaFiles(Files):
    uuid_pattern = f"(GPU-|MIG-)?{DASHED_UUID}"

    def check_machine(self, machine: Topology) -> None:
        devices = machine.devices
        for first, second in itertools.combinations(devices, 2):
            both_mig = is_mig(first.uuid) and is_mig(second.uuid)
            if first.pci_address == second.pci_address and not both_mig:
                raise MachineFileError(
                    f"devices[{second.index}].pci_address repeats that of devices[{first.index}], "
                    "which only MIG instances may do"
                )
        counts = [0] * len(devices)
        for (a, b), link in machine.links().items():
            where = f"the link from {a} to {b} has the kind {link.kind}"
            if link.kind == "nvswitch" and not link.count:
                raise MachineFileError(f"{where}, so it needs a count")
            if link.kind == "pcie" and not link.pcie_path:
                raise MachineFileError(f"{where}, so it needs a pcie_path")
            if link.kind == "same_card" and devices[a].pci_address != devices[b].pci_address:
                raise MachineFileError(f"{where}, but two PCI addresses")
            counts[a] += (link.count or 0) if link.kind == "nvlink" else 0
            if counts[a] > MAX_LINKS:
                raise MachineFileError(f"device {a} has a count of NVLinks above {MAX_LINKS}")
