"""Which machines AMD's driver could report."""

from _torch_peer.drivers.interface.files import Files
from _torch_peer.drivers.vendors.amd.naming import card_of
from _torch_peer.errors import MachineFileError
from _torch_peer.model.topology import Device, Topology


class AmdFiles(Files):
    uuid_pattern = "GPU-[0-9a-f]{16}"

    def default_uuid(self, made_up: bytes) -> str | None:
        return None

    def key_field(self, device: Device) -> tuple[str, object]:
        return "pci_address", device.pci_address

    def check_machine(self, machine: Topology) -> None:
        cards = [card_of(device.pci_address) for device in machine.devices]
        for (a, b), link in machine.links().items():
            if link.refusal not in (None, *self.vendor.links.refusals):
                raise MachineFileError(f"the link from {a} to {b} has a refusal that amd lacks")
            if (link.kind == "same_card") != (cards[a] == cards[b]):
                raise MachineFileError(
                    f"the link from {a} to {b} must have the kind same_card if, and only if, the "
                    "two PCI addresses differ in their function alone"
                )
