"""The machine as a job may use it: what the driver claims, less what is known to be faulty."""

import dataclasses
from collections.abc import Mapping, Sequence

from . import known, vendors
from .arguments import Pair
from .backend import Backend
from .deadline import Deadline
from .describe import describe, unless_lost
from .helper import process
from .model import Topology
from .native import NativeBackend, first_with_devices
from .vendor import Vendor
from .verify.cache import KeyPair
from .verify.rules import Finding


def topology(backend: Backend, indices: Sequence[int]) -> Topology:
    faults = known.faults(backend, indices)
    return with_vetoes(describe(backend, indices, faults), faults)


def with_vetoes(claims: Topology, faults: Mapping[Pair, Finding]) -> Topology:
    """Without access over the faulty pairs, or to and from a lost GPU."""
    rows = []
    for device, traits, claimed in zip(claims.devices, claims._traits, claims._rows, strict=True):
        row = []
        for peer, peers_traits, link in zip(claims.devices, claims._traits, claimed, strict=True):
            if fault := faults.get((device.index, peer.index)):
                link = link._vetoed(known.reason_for(fault))
            row.append(unless_lost(link, traits + peers_traits))
        rows.append(tuple(row))
    return dataclasses.replace(claims, _rows=tuple(rows))


def first_veto(machine: Topology) -> tuple[str, str] | None:
    """The ends of a pair that the driver claims in vain, and the reason."""
    name = machine.device_type
    for (a, b), link in machine._peer_links().items():
        if link.claimed and not link.access:
            return f"{name}:{a} to {name}:{b}", str(link.reason)
    return None


def warn_of_vetoes(machine: Topology) -> None:
    if veto := first_veto(machine):
        known.warn_of_veto(*veto)


def faults_in_helper(vendor: Vendor) -> dict[KeyPair, Finding]:
    """For a process that must not start the driver, whose version the cache goes by."""
    call = _faults_of, (vendor.name,)
    return dict(process.call_once(call, vendor.unmask(), Deadline(process.DEFAULT_TIMEOUT)))


def _faults_of(vendor_name: str) -> dict[KeyPair, Finding]:
    return known.faults_by_key(NativeBackend(vendors.BY_NAME[vendor_name]))


def topology_in_helper(candidates: Sequence[Vendor]) -> Topology:
    """Of the first vendor that has devices."""
    call = _topology_of_first, ([vendor.name for vendor in candidates],)
    machine: Topology = process.call_once(call, {}, Deadline(process.DEFAULT_TIMEOUT))
    return machine


def _topology_of_first(vendor_names: Sequence[str]) -> Topology:
    backend = first_with_devices(vendors.BY_NAME[name] for name in vendor_names)
    return topology(backend, range(backend.device_count()))
