"""How a vendor names its GPUs and its driver. By default a GPU's key is its UUID."""

from contextlib import suppress
from typing import NamedTuple

from _torch_peer import _C
from _torch_peer.drivers import sysfs
from _torch_peer.drivers.interface.vendor import Part
from _torch_peer.errors import if_offered

DASHED_UUID = r"(?i:[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})"


def dashed(uuid: bytes) -> str:
    digits = uuid.hex()
    return "-".join((digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]))


def normal_pci_address(text: str) -> str:
    """As sysfs spells it. Vendors' libraries pad the domain differently."""
    domain, _, rest = text.partition(":")
    return f"{int(domain, 16):04x}:{rest.lower()}"


class Identity(NamedTuple):
    #: What tells this GPU from all others of the host, in any process and under any mask.
    key: str | None = None
    name: str | None = None
    uuid: str | None = None
    pci_address: str | None = None


class Naming(Part):
    """A handle is a device's number in the extension, which need not be torch's index."""

    #: Cached verdicts end when one of these changes.
    kernel_modules: tuple[str, ...] = ()

    def uuid_text(self, uuid: bytes) -> str | None:
        return dashed(uuid)

    def uuid_bytes(self, text: str | None) -> bytes:
        return bytes.fromhex((text or "")[-36:].replace("-", ""))

    def uuid(self, handle: int) -> str | None:
        return if_offered(lambda: self.uuid_text(_C.uuid(self.vendor.name, handle)))

    def key(self, handle: int) -> str | None:
        return self.uuid(handle)

    def printed_name(self, key: str) -> str:
        """How the vendor's tools and masks name a GPU, as far as its key tells."""
        return key

    def card_address(self, pci_address: str) -> str:
        """Where sysfs has the card of a device."""
        return pci_address

    def driver_version(self, identity: str) -> str:
        """For people, from the text of the extension's `driver_identity`."""
        return identity

    def pci_address(self, handle: int) -> str | None:
        """As sysfs spells it."""
        address = if_offered(lambda: _C.pci_address(self.vendor.name, handle))
        return normal_pci_address(address) if address else None

    def identity(self, handle: int) -> Identity:
        """All that the driver says of who a device is."""
        name = if_offered(lambda: _C.name(self.vendor.name, handle))
        return Identity(self.key(handle), name, self.uuid(handle), self.pci_address(handle))

    def versions(self, identity: str) -> str:
        """For people: the kernel driver's version, where it gives one, and the library's."""
        versions = []
        for module in self.kernel_modules:
            if version := sysfs.module_version(module):
                versions.append(f"{module} {version}")
        with suppress(ValueError):
            versions.append(self.driver_version(identity))
        return ", ".join(versions) or "unknown"
