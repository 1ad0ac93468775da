"""The machine as a job may use it: what the driver claims, less what is known to be faulty."""

from collections.abc import Mapping, Sequence

from _torch_peer.describe.links import describe, unless_lost
from _torch_peer.drivers import vendors
from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.choice import any_accelerator
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.evidence import explain, known
from _torch_peer.evidence.rules import Outcome
from _torch_peer.helper import process
from _torch_peer.model.topology import Topology
from _torch_peer.support import settings
from _torch_peer.support.arguments import KeyPair, Pair
from _torch_peer.support.deadline import Deadline


def topology(backend: Backend, indices: Sequence[int]) -> Topology:
    faults = known.faults(backend, indices)
    return with_vetoes(describe(backend, indices, faults), faults)


def with_vetoes(claims: Topology, faults: Mapping[Pair, Outcome]) -> Topology:
    """Without access over the faulty pairs, or to and from a lost GPU."""
    vetoed = {}
    for (device, peer), link in claims.links().items():
        if fault := faults.get((device, peer)):
            link = link.vetoed(explain.reason_for(fault))
        link = unless_lost(link, claims.traits(device) + claims.traits(peer))
        if link.is_vetoed:
            vetoed[device, peer] = link
    return claims.with_links(vetoed)


def first_veto(machine: Topology) -> tuple[str, str] | None:
    """The ends of a pair that the driver claims in vain, and the reason."""
    name = machine.device_type
    for (a, b), link in machine.links().items():
        if link.is_vetoed:
            return f"{name}:{a} to {name}:{b}", str(link.reason)
    return None


def warn_of_vetoes(machine: Topology) -> None:
    if veto := first_veto(machine):
        explain.warn_of_veto(*veto)


def faults_in_helper(vendor: Vendor) -> dict[KeyPair, Outcome]:
    """For a process that must not start the driver, whose version the cache goes by."""
    call = _faults_of, (vendor.name,)
    return dict(
        process.call_once(call, vendor.masking.unmask(), Deadline(settings.DRIVER_START_SECONDS))
    )


def _faults_of(vendor_name: str) -> dict[KeyPair, Outcome]:
    return known.faults_by_key(NativeBackend(vendors.BY_NAME[vendor_name]))


def topology_in_helper(candidates: Sequence[Vendor]) -> Topology:
    """Of the first vendor that has devices."""
    call = _topology_of_first, ([vendor.name for vendor in candidates],)
    machine: Topology = process.call_once(call, {}, Deadline(settings.DRIVER_START_SECONDS))
    return machine


def _topology_of_first(vendor_names: Sequence[str]) -> Topology:
    backend = any_accelerator(vendors.BY_NAME[name] for name in vendor_names)
    return topology(backend, range(backend.device_count()))
