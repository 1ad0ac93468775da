"""What a machine file may say of a vendor's GPUs."""

from _torch_peer.drivers.interface.naming import DASHED_UUID, dashed
from _torch_peer.drivers.interface.vendor import Part
from _torch_peer.model.topology import Device, Topology


class Files(Part):
    """By default every device has a UUID of its own, and a PCI address."""

    #: Whether its driver may give no PCI address for a device.
    may_lack_pci_address = False
    #: How a machine file may spell a UUID.
    uuid_pattern = DASHED_UUID

    def default_uuid(self, made_up: bytes) -> str | None:
        """For a simulated device that has none, if the vendor's devices all do."""
        return dashed(made_up)

    def key_field(self, device: Device) -> tuple[str, object]:
        """The name and value of the field that no two devices may share."""
        return "uuid", self.vendor.naming.uuid_bytes(device.uuid)

    def check_machine(self, machine: Topology) -> None:
        """Raises MachineFileError for a machine that this vendor's driver could not report."""
