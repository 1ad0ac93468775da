"""How a vendor's GPUs are wired, and its words for that. By default every link is unknown."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from _torch_peer import _C
from _torch_peer.drivers.interface.naming import Identity
from _torch_peer.drivers.interface.vendor import Part, Vendor
from _torch_peer.errors import DriverError
from _torch_peer.model.topology import Fabric, Link, bare_link
from _torch_peer.support import log


class ErrorCount(NamedTuple):
    value: int
    #: By how much it may rise during a measurement on a healthy link.
    tolerance: int = 0


class FastLink(NamedTuple):
    """A vendor's own kind of link."""

    #: Its cell in the link matrix, and the legend's label and meaning for that cell.
    label: Callable[[Link], tuple[str, str, str]]
    #: What to try when transfers over it fail.
    advice: str
    #: The name of the switch that it passes through, if it does.
    hub: str | None = None
    #: The GB/s to judge a measurement by, from the nominal rate and the bonded links.
    reference_rate: Callable[[float, int], float] = lambda nominal, count: nominal


class Trait(NamedTuple):
    """Something unusual about a device, which a machine file can state."""

    #: What a report says of it, as the rest of a sentence about the GPU.
    note: str | None = None
    #: The code of the finding that a health check makes of it, if any, and what to try.
    finding: str | None = None
    remedy: str = ""


class FabricTerms(NamedTuple):
    """A vendor's words for a fabric that spans hosts."""

    name: str
    link_kind: str
    #: The trait of a GPU that has joined, and on which handles do not work.
    no_handles: str
    #: What to try when members of one fabric cannot import each other's handles.
    split_advice: str


class Wiring:
    """How some devices are wired. This base knows only their identities, and nothing fails."""

    def __init__(self, identities: Mapping[int, Identity]) -> None:
        self.identities = identities

    def printed_uuid(self, device: int) -> str | None:
        return self.identities[device].uuid

    def fabric(self, device: int) -> Fabric | None:
        return None

    def failure(self, device: int) -> DriverError | None:
        """What kept the device's fabric from being read, if anything did."""
        return None

    def traits(self, device: int) -> tuple[str, ...]:
        """Keys of `Vendor.traits`, or `LOST`."""
        return ()

    def route(self, device: int, peer: int) -> Link:
        address = self.identities[device].pci_address
        shared = address is not None and address == self.identities[peer].pci_address
        return bare_link("same_card") if shared else self.route_between_cards(device, peer)

    def route_between_cards(self, device: int, peer: int) -> Link:
        return self.unknown(device, peer, "this back end does not describe links")

    def refusal(self, device: int, peer: int) -> str | None:
        """A key of `Vendor.refusals`, if the driver says why it gives no access."""
        return None

    def switch_links(self, device: int) -> int | None:
        """How many of its live links lead to a switch. A pair's count is only the lesser of two."""
        return None

    def error_counts(self, device: int) -> dict[str, ErrorCount]:
        """Those of the vendor's own counters that can be read, by what they count."""
        return {}

    def unknown(self, device: int, peer: int, why: object, pcie_path: str | None = None) -> Link:
        log.debug("The link between devices %d and %d is unknown: %s", device, peer, why)
        return bare_link("unknown", None, pcie_path)


class Links(Part):
    """What holds for all of a vendor's machines. `wiring` reads the one at hand."""

    fast_links: Mapping[str, FastLink] = {}
    #: Codes for "no access", and what they mean.
    refusals: Mapping[str, str] = {}
    #: Traits that its devices may have in a machine file.
    traits: Mapping[str, Trait] = {}
    #: Whether its library gives PCIe paths. Otherwise they come from sysfs.
    reports_pcie_paths = False
    #: The PCI vendor ids of a switch that its cards carry between the slot and the GPU.
    own_bridge_makers: tuple[int, ...] = ()
    #: How many peers a GPU may have at a time, without a switch of the vendor's own.
    peer_limit: int | None = None
    fabric: FabricTerms | None = None

    def has_atomics(self, handle: int, peer: int) -> bool:
        return _C.has_atomics(self.vendor.name, handle, peer)

    @contextmanager
    def wiring(self, identities: Mapping[int, Identity]) -> Iterator[Wiring]:
        yield Wiring(identities)


def wiring_of(
    vendor: Vendor | None, identities: Mapping[int, Identity]
) -> AbstractContextManager[Wiring]:
    """A reading of these devices' wiring. Without a vendor, nothing is known of it."""
    if vendor is None:
        return nullcontext(Wiring(identities))
    return vendor.links.wiring(identities)
