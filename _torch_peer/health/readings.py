"""What a health check reads from a node beyond its topology."""

from typing import NamedTuple

from _torch_peer.describe.links import places_of
from _torch_peer.drivers import sysfs
from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.interface.links import ErrorCount, wiring_of
from _torch_peer.errors import DriverError

#: Each one's file, label and tolerance. A replay, of which DCGM allows 80, is a correctable error.
_PCIE_COUNTERS = {
    "correctable PCIe errors": ("aer_dev_correctable", "TOTAL_ERR_COR", 80),
    "non-fatal PCIe errors": ("aer_dev_nonfatal", "TOTAL_ERR_NONFATAL", 0),
    "fatal PCIe errors": ("aer_dev_fatal", "TOTAL_ERR_FATAL", 0),
}


class Readings(NamedTuple):
    error_counts: dict[int, dict[str, ErrorCount]]
    switch_links: dict[int, int]
    #: Why a device's fabric could not be read.
    unread_fabrics: dict[int, DriverError]
    #: The vendor's cards that no longer answer, by address, and their devices if any are listed.
    off_the_bus: dict[str, list[int]]


def read(backend: Backend) -> Readings:
    vendor = backend.vendor
    if vendor is None:
        return Readings({}, {}, {}, {})
    identities = {index: backend.identity(index) for index in range(backend.device_count())}
    with wiring_of(backend.vendor, identities) as wiring:
        counts = {index: wiring.error_counts(index) for index in identities}
        links = {index: wiring.switch_links(index) for index in identities}
        failures = {index: wiring.failure(index) for index in identities}
    for index, place in places_of(vendor, identities).items():
        for name, (file, label, tolerance) in _PCIE_COUNTERS.items():
            found = [n for at in place.at_slot if (n := sysfs.number(at, file, label)) is not None]
            counts[index] |= {name: ErrorCount(sum(found), tolerance)} if found else {}
    # A driver may leave a lost GPU out of its list. The kernel still has it.
    cards: dict[str, list[int]] = {
        a: [] for m in vendor.naming.kernel_modules for a in sysfs.bound_to(m)
    }
    for index, identity in identities.items():
        if identity.pci_address:
            cards.setdefault(vendor.naming.card_address(identity.pci_address), []).append(index)
    return Readings(
        counts,
        {index: count for index, count in links.items() if count},
        {index: why for index, why in failures.items() if why},
        {address: listed for address, listed in cards.items() if sysfs.has_left_the_bus(address)},
    )
