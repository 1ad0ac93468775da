"""AMD's GPUs go by their PCI addresses."""

from _torch_peer.drivers.interface.naming import Naming

_NO_UUID = b"XX".ljust(16, b"\0")


def card_of(pci_address: str | None) -> str | None:
    """A partition's number takes the place of the PCI function."""
    return pci_address and pci_address.rpartition(".")[0]


def address_of_card(pci_address: str) -> str:
    return f"{card_of(pci_address)}.0"


class AmdNaming(Naming):
    kernel_modules = ("amdgpu",)

    # The bytes are already text: the card's unique id in hex.
    def uuid_text(self, uuid: bytes) -> str | None:
        return None if uuid.startswith(b"XX") else "GPU-" + uuid.decode("ascii", "replace")

    def uuid_bytes(self, text: str | None) -> bytes:
        return text.removeprefix("GPU-").encode() if text else _NO_UUID

    def key(self, handle: int) -> str | None:
        # Many cards have no UUID, and the partitions of a card share one.
        return self.pci_address(handle)

    def card_address(self, pci_address: str) -> str:
        return address_of_card(pci_address)

    def driver_version(self, identity: str) -> str:
        major, rest = divmod(int(identity.split()[0]), 10**7)
        return f"HIP {major}.{rest // 10**5}.{rest % 10**5}"
