"""Builds a Topology from the driver's answers and the wiring."""

import itertools
from collections.abc import Collection, Mapping, Sequence

from . import pci, vendors
from .arguments import Pair
from .backend import Backend
from .deadline import Deadline
from .helper import process
from .model import Device, Link, Topology
from .native import NativeBackend, handles_by_key
from .vendor import LOST, Identity, Route, Vendor, Wiring

_LOST = "has stopped responding or fallen off the bus: read the kernel log, and reset it"


def note_on(vendor: Vendor | None, traits: Sequence[str]) -> str | None:
    """What is wrong with a device of these traits, as the rest of a sentence about it."""
    notes = {LOST: _LOST, **(vendor.traits if vendor else {})}
    return next((notes[trait] for trait in traits if notes.get(trait)), None)


def unless_lost(link: Link, traits: Sequence[str]) -> Link:
    """`traits` are those of both ends. Drivers go on claiming a GPU that is lost."""
    if LOST not in traits:
        return link
    return link._vetoed(f"the driver gives access, but one of the GPUs {_LOST}")


def describe(backend: Backend, indices: Sequence[int], faulty: Collection[Pair] = ()) -> Topology:
    """What the driver claims.

    Asking some drivers about a pair runs a copy. So only the given devices are asked about, and
    such a driver is not asked again about the `faulty` pairs.
    """
    identities = {index: backend.identity(index) for index in indices}
    places, nics = places_of(backend.vendor, identities), pci.rdma_nics()
    with backend.wiring(identities) as wiring:
        devices = tuple(_device(wiring, index, places.get(index), nics) for index in indices)
        routes = {(a, a): Route("same_card") for a in indices}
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
    with backend.wiring(identities) as wiring:
        links = []
        for peer in peers:
            route = _route(backend.vendor, wiring, places, device, peer)
            link = _link(backend, wiring, device, peer, route, identities[peer].key in faulty_keys)
            links.append(unless_lost(link, wiring.traits(device) + wiring.traits(peer)))
        return links


def places_of(vendor: Vendor | None, identities: Mapping[int, Identity]) -> dict[int, pci.Place]:
    places = {
        index: pci.place_of(vendor.card_address(found.pci_address), vendor.own_bridge_makers)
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
) -> Route:
    """The vendor's account of it, with what the PCI tree adds."""
    route = wiring.route(device, peer)
    if not vendor or route.kind == "same_card" or device not in places or peer not in places:
        return route
    if not vendor.reports_pcie_paths:
        route = route._replace(pcie_path=places[device].path_to(places[peer]))
    if route.kind == "pcie":
        route = route._replace(bandwidth=places[device].bandwidth_to(places[peer]))
    return route


def _link(
    backend: Backend, wiring: Wiring, device: int, peer: int, route: Route, is_faulty: bool
) -> Link:
    path = route.kind, route.links, route.pcie_path
    if is_faulty and backend.vendor and backend.vendor.transfer.query_crosses_link:
        return Link(True, None, *path, None, route.bandwidth)  # or it would not have been tested
    if backend.can_access(device, peer):
        return Link(True, backend.has_atomics(device, peer), *path, None, route.bandwidth)
    if device == peer:
        return Link(False, False, *path, "a device is not its own peer")
    refusal = wiring.refusal(device, peer)
    reason = "the driver gives no access"
    notes = [
        note for end in (device, peer) if (note := note_on(backend.vendor, wiring.traits(end)))
    ]
    if refusal and backend.vendor:
        reason = backend.vendor.refusals[refusal]
    elif not notes:
        reason += ", and does not say why"
    if notes:
        reason += f"; one of the GPUs {notes[0]}"
    elif route.kind == "pcie":
        across = ", across CPU sockets" if route.pcie_path == "SYS" else ""
        reason += f"; only PCIe joins them{across}"
    return Link(False, False, *path, reason, None, refusal)


def links_past_mask(
    vendor: Vendor, key: str, peer_keys: Sequence[str], faulty_keys: set[str], deadline: Deadline
) -> dict[str, Link]:
    """A GPU's links to those of the peers that a process without a mask can see."""
    call = _links_by_key, (vendor.name, key, peer_keys, faulty_keys)
    return dict(process.call_once(call, vendor.unmask(), deadline))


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
