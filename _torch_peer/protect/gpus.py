"""Tests a job's GPUs on one host, masked or not, and works out the limits that they need."""

import itertools
from collections.abc import Collection, Mapping, Sequence

from _torch_peer.describe.links import describe
from _torch_peer.drivers import vendors
from _torch_peer.drivers.native import NativeBackend, handles_by_key
from _torch_peer.errors import PeerError
from _torch_peer.evidence import known
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.helper import process
from _torch_peer.model.topology import Topology
from _torch_peer.protect import limits
from _torch_peer.protect.limits import Limits
from _torch_peer.support import log
from _torch_peer.support.arguments import KeyPair
from _torch_peer.support.deadline import Background, Deadline
from _torch_peer.trials.verify import judge_claimed, judge_pairs

# Of the timeout, for describing the links once a fault has been found.
_DESCRIBING_SECONDS = 3.0


def indices_by_key(backend: NativeBackend) -> dict[str, int]:
    return {backend.key(index) or "": index for index in range(backend.device_count())}


def claims_past_mask(
    backend: NativeBackend, keys: Sequence[str], deadline: Deadline
) -> tuple[dict[str, str], list[KeyPair]]:
    """The PCI addresses of those GPUs that only a mask hides, if anything, and their claims."""
    call = _claims, (backend.vendor.name, keys, set(known.faults_by_key(backend)))
    addresses, claimed = process.call_once(call, backend.vendor.masking.unmask(), deadline)
    return addresses, claimed


def judge_visible(
    backend: NativeBackend, indices: Sequence[int], request: Request
) -> dict[KeyPair, Outcome]:
    outcomes = judge_pairs(
        backend, list(itertools.permutations(indices, 2)), _leaving_time(request)
    )
    return {(backend.key(a) or "", backend.key(b) or ""): f for (a, b), f in outcomes.items()}


def judge_past_mask(
    backend: NativeBackend,
    claimed: Sequence[KeyPair],
    addresses: Mapping[str, str],
    request: Request,
) -> dict[KeyPair, Outcome]:
    return judge_claimed(backend, claimed, addresses, _leaving_time(request))


def _leaving_time(request: Request) -> Request:
    return request._replace(deadline=request.deadline.with_reserve(_DESCRIBING_SECONDS))


def limits_for(
    backend: NativeBackend, outcomes: Mapping[KeyPair, Outcome], deadline: Deadline
) -> Limits:
    vetoed = {pair for pair, outcome in outcomes.items() if outcome.rule.vetoes}
    if not vetoed:
        return limits.NO_LIMITS
    if not backend.vendor.transfers.collectives.levels:
        return limits.STRICTEST
    keys = list(dict.fromkeys(key for pair in outcomes for key in pair))
    try:
        topology = _topology_of(backend, keys, deadline.with_reserve(0.2))
    except PeerError as error:
        log.debug("The links are unknown, so no peer access is kept: %s", error)
        return limits.STRICTEST
    position = {key: number for number, key in enumerate(keys)}
    faulty = {(position[a], position[b]) for a, b in vetoed}
    passed = (pair for pair, outcome in outcomes.items() if outcome.cause is Cause.PASSED)
    good = {(position[a], position[b]) for a, b in passed}
    return limits.against(backend.vendor, topology, faulty, good)


def _topology_of(backend: NativeBackend, keys: Sequence[str], deadline: Deadline) -> Topology:
    visible = indices_by_key(backend)
    if visible.keys() >= set(keys):
        indices = [visible[key] for key in keys]
        return Background(lambda: describe(backend, indices)).result(deadline)
    call = _describe, (backend.vendor.name, keys)
    topology: Topology = process.call_once(call, backend.vendor.masking.unmask(), deadline)
    return topology


# These run in a helper that has no mask.


def _backend_over(vendor_name: str, keys: Sequence[str]) -> NativeBackend:
    """Of those GPUs that this process can see."""
    vendor = vendors.BY_NAME[vendor_name]
    handles = handles_by_key(vendor)
    return NativeBackend(vendor, [handles[key] for key in keys if key in handles])


def _claims(
    vendor_name: str, keys: Sequence[str], faulty: Collection[KeyPair]
) -> tuple[dict[str, str], list[KeyPair]]:
    backend = _backend_over(vendor_name, keys)
    seen = indices_by_key(backend)
    claimed = []
    for a, b in itertools.permutations(seen, 2):
        # Some drivers try the link to answer, so they are not asked about a faulty one.
        if (a, b) in faulty or backend.can_access(seen[a], seen[b]):
            claimed.append((a, b))
    return {key: backend.pci_address(index) or "" for key, index in seen.items()}, claimed


def _describe(vendor_name: str, keys: Sequence[str]) -> Topology:
    backend = _backend_over(vendor_name, keys)
    if backend.device_count() < len(keys):
        raise PeerError("a GPU has gone since it was tested")
    return describe(backend, range(len(keys)))
