"""Builds a Topology from the driver's answers and the wiring."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from _torch_peer.drivers import pci, vendors
from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.interface.links import Wiring, wiring_of
from _torch_peer.drivers.interface.naming import Identity
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.drivers.native import NativeBackend, handles_by_key
from _torch_peer.helper import process
from _torch_peer.model.topology import LOST, Device, Link, Topology, bare_link
from _torch_peer.support.arguments import Pair
from _torch_peer.support.deadline import Deadline

_LOST = "has stopped responding or fallen off the bus: read the kernel log, and reset it"


def note_on(vendor: Vendor | None, traits: Sequence[str]) -> str | None:
    """What is wrong with a device of these traits, as the rest of a sentence about it."""
    for trait in traits:
        if trait == LOST:
            return _LOST
        known = vendor.links.traits.get(trait) if vendor else None
        if known and known.note:
            return known.note
    return None


def unless_lost(link: Link, traits: Sequence[str]) -> Link:
    """`traits` are those of both ends. Drivers go on claiming a GPU that is lost."""
    if LOST not in traits:
        return link
    return link.vetoed(f"the driver gives access, but one of the GPUs {_LOST}")


def describe(backend: Backend, indices: Sequence[int], faulty: Collection[Pair] = ()) -> Topology:
    """What the driver claims.

    Asking some drivers about a pair runs a copy. So only the given devices are asked about, and
    such a driver is not asked again about the `faulty` pairs.
    """
    identities = {index: backend.identity(index) for index in indices}
    places, nics = places_of(backend.vendor, identities), pci.rdma_nics()
    with wiring_of(backend.vendor, identities) as wiring:
        devices = tuple(_device(wiring, index, places.get(index), nics) for index in indices)
        routes = {(a, a): bare_link("same_card") for a in indices}
        for a, b in itertools.combinations(indices, 2):
            routes[a, b] = routes[b, a] = _route(backend.vendor, wiring, places, a, b)
        rows = tuple(
            tuple(_link(backend, wiring, a, b, routes[a, b], (a, b) in faulty) for b in indices)
            for a in indices
        )
        return Topology(backend.device_type, devices, rows, tuple(map(wiring.traits, indices)))


def links_from(
    backend: Backend, device: int, peers: Sequence[int], faulty_keys: Collection[str]
) -> list[Link]:
    """One row of a topology, without asking about any other pair. A lost GPU has no access."""
    identities = {index: backend.identity(index) for index in (device, *peers)}
    places = places_of(backend.vendor, identities)
    with wiring_of(backend.vendor, identities) as wiring:
        links = []
        for peer in peers:
            route = _route(backend.vendor, wiring, places, device, peer)
            link = _link(backend, wiring, device, peer, route, identities[peer].key in faulty_keys)
            links.append(unless_lost(link, wiring.traits(device) + wiring.traits(peer)))
        return links


def places_of(vendor: Vendor | None, identities: Mapping[int, Identity]) -> dict[int, pci.Place]:
    places = {
        index: pci.place_of(
            vendor.naming.card_address(found.pci_address), vendor.links.own_bridge_makers
        )
        for index, found in identities.items()
        if vendor and found.pci_address
    }
    return {index: place for index, place in places.items() if place}


def _device(
    wiring: Wiring, index: int, place: pci.Place | None, nics: dict[str, pci.Place]
) -> Device:
    found = wiring.identities[index]
    identity = (
        index,
        found.name,
        wiring.printed_uuid(index),
        found.pci_address,
        wiring.fabric(index),
    )
    if place is None:
        return Device(*identity)
    return Device(*identity, place.numa_node, place.cpus(), place.pcie, place.paths_to(nics))


def _route(
    vendor: Vendor | None, wiring: Wiring, places: Mapping[int, pci.Place], device: int, peer: int
) -> Link:
    """The vendor's account of it, with what the PCI tree adds."""
    route = wiring.route(device, peer)
    if not vendor or route.kind == "same_card" or device not in places or peer not in places:
        return route
    if not vendor.links.reports_pcie_paths:
        route = replace(route, pcie_path=places[device].path_to(places[peer]))
    if route.kind == "pcie":
        route = replace(route, bandwidth=places[device].bandwidth_to(places[peer]))
    return route


def _link(
    backend: Backend, wiring: Wiring, device: int, peer: int, route: Link, is_faulty: bool
) -> Link:
    if is_faulty and backend.vendor and backend.vendor.transfers.query_crosses_link:
        return route.granted(atomics=None)  # or it would not have been tested
    if backend.can_access(device, peer):
        return route.granted(backend.has_atomics(device, peer))
    if device == peer:
        return route.refused("a device is not its own peer")
    refusal = wiring.refusal(device, peer)
    reason = "the driver gives no access"
    notes = [
        note for end in (device, peer) if (note := note_on(backend.vendor, wiring.traits(end)))
    ]
    if refusal and backend.vendor:
        reason = backend.vendor.links.refusals[refusal]
    elif not notes:
        reason += ", and does not say why"
    if notes:
        reason += f"; one of the GPUs {notes[0]}"
    elif route.kind == "pcie":
        across = ", across CPU sockets" if route.pcie_path == "SYS" else ""
        reason += f"; only PCIe joins them{across}"
    return route.refused(reason, refusal)


def links_past_mask(
    vendor: Vendor, key: str, peer_keys: Sequence[str], faulty_keys: set[str], deadline: Deadline
) -> dict[str, Link]:
    """A GPU's links to those of the peers that a process without a mask can see."""
    call = _links_by_key, (vendor.name, key, peer_keys, faulty_keys)
    return dict(process.call_once(call, vendor.masking.unmask(), deadline))


def _links_by_key(
    vendor_name: str, key: str, peer_keys: Sequence[str], faulty_keys: set[str]
) -> dict[str, Link]:
    vendor = vendors.BY_NAME[vendor_name]
    handles = handles_by_key(vendor)
    if key not in handles:
        return {}
    seen = [peer for peer in peer_keys if peer in handles]
    backend = NativeBackend(vendor, [handles[found] for found in (key, *seen)])
    return dict(
        zip(seen, links_from(backend, 0, range(1, len(seen) + 1), faulty_keys), strict=True)
    )
