"""Xe Link, as Level Zero's fabric edges show it."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from _torch_peer import _C
from _torch_peer.drivers import sysfs
from _torch_peer.drivers.interface.links import ErrorCount, FastLink, Links, Trait, Wiring
from _torch_peer.drivers.interface.naming import Identity
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.errors import DriverError
from _torch_peer.model.topology import LOST, Link, bare_link


def _label(link: Link) -> tuple[str, str, str]:
    if link.count:
        return "XL", "XL", "a direct Xe Link"
    return "XL*", "XL*", "Xe Link, through another tile"


# Intel's own diagnostic expects 19 GB/s of a card with two tiles, whatever its ports signal at.
_FAST_LINKS = {
    "xelink": FastLink(
        _label,
        "look for Xe Link port errors in the kernel log",
        reference_rate=lambda nominal, count: min(nominal, 19),
    )
}
_PORT_DRIVERS = ("iaf.", "i915.iaf.")
_TRAITS = {"integrated": Trait()}


class IntelLinks(Links):
    fast_links = _FAST_LINKS
    traits = _TRAITS
    own_bridge_makers = (0x8086,)

    @contextmanager
    def wiring(self, identities: Mapping[int, Identity]) -> Iterator[Wiring]:
        yield _FabricWiring(self.vendor, identities)


class _FabricWiring(Wiring):
    def __init__(self, vendor: Vendor, identities: Mapping[int, Identity]) -> None:
        super().__init__(identities)
        self._vendor = vendor

    @functools.cached_property
    def _handles(self) -> dict[str | None, int]:
        return {self._vendor.naming.key(h): h for h in range(_C.device_count(self._vendor.name))}

    def traits(self, device: int) -> tuple[str, ...]:
        address = self.identities[device].pci_address
        return (LOST,) if address and sysfs.has_left_the_bus(address) else ()

    def route_between_cards(self, device: int, peer: int) -> Link:
        try:
            ends = [self._handles.get(self.identities[end].key) for end in (device, peer)]
            if ends[0] is None or ends[1] is None:
                return self.unknown(device, peer, "a mask hides one of them from this process")
            edges = _C.fabric_edges(self._vendor.name, ends[0], ends[1])
            models = [model for model, _ in edges]
            doubtful = not models and self._may_have_ports(device) and self._may_have_ports(peer)
            doubtful = doubtful and not self._has_xelink(ends[0])
        except DriverError as error:  # the calls are experimental, and not every device is a vertex
            return self.unknown(device, peer, error)
        if "MDFI" in models:
            return bare_link("same_card")
        if any("XeLink" in model for model in models):
            # An edge through another tile has a joined name, such as MDFI-XeLink, and no count.
            bandwidth = float(sum(rate for _, rate in edges))
            return bare_link("xelink", models.count("XeLink") or None, None, bandwidth or None)
        if models:
            return self.unknown(device, peer, f"its edges are of the models {models}")
        if doubtful:
            why = "the cards may have Xe Link ports, and without libnl-genl-3 the driver lists none"
            return self.unknown(device, peer, why)
        return bare_link("pcie")

    def error_counts(self, device: int) -> dict[str, ErrorCount]:
        address, ports = self.identities[device].pci_address or "", [""]
        for prefixes in _PORT_DRIVERS, "sd.", "port.":
            below = ((port, name) for port in ports for name in sysfs.entries(address, port) or ())
            ports = [f"{port}{name}/" for port, name in below if name.startswith(prefixes)]
        return {
            f"Xe Link {kind}": ErrorCount(
                sum(sysfs.number(address, f"{p}link_{kind}") or 0 for p in ports)
            )
            for kind in ("failures", "degrades")
            if ports
        }

    def _may_have_ports(self, device: int) -> bool:
        address = self.identities[device].pci_address
        names = sysfs.entries(address) if address else []
        return names is None or any(name.startswith(_PORT_DRIVERS) for name in names)

    def _has_xelink(self, handle: int) -> bool:
        """One such edge shows that the driver can read them."""
        others = [other for other in self._handles.values() if other != handle]
        edges = (_C.fabric_edges(self._vendor.name, handle, other) for other in others)
        return any("XeLink" in model for found in edges for model, _ in found)
