"""Tests a job's GPUs on one host, masked or not, and works out the limits that they need.

GPUs go by their keys here, as each process may have a mask of its own.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from _torch_peer.describe.links import describe
from _torch_peer.drivers import vendors
from _torch_peer.drivers.native import NativeBackend, handles_by_key
from _torch_peer.errors import PeerError
from _torch_peer.evidence import explain, known
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.helper import process
from _torch_peer.model.topology import Topology
from _torch_peer.protect import environment, limits
from _torch_peer.protect.limits import Limits
from _torch_peer.support import log
from _torch_peer.support.arguments import KeyPair, Pair
from _torch_peer.support.deadline import Background, Deadline
from _torch_peer.trials.verify import judge_claimed, judge_pairs

# The part of the timeout that is kept for describing the links once a fault has been found.
_DESCRIBING_SECONDS = 3.0


def indices_by_key(backend: NativeBackend) -> dict[str, int]:
    """The index of each visible GPU."""
    return {backend.key(index) or "": index for index in range(backend.device_count())}


def by_key(backend: NativeBackend, outcomes: Mapping[Pair, Outcome]) -> dict[KeyPair, Outcome]:
    """The same outcomes, with the GPUs' keys in place of their indices."""
    keyed = {}
    for (device, peer), outcome in outcomes.items():
        keyed[backend.key(device) or "", backend.key(peer) or ""] = outcome
    return keyed


def veto_in_words(pair: KeyPair, veto: Outcome) -> str:
    """Which pair is vetoed and why, for a message."""
    return f"from GPU {pair[0]} to GPU {pair[1]}, {explain.reason_for(veto)}"


def judge_visible(
    backend: NativeBackend, indices: Sequence[int], request: Request
) -> dict[KeyPair, Outcome]:
    """The outcome of every pair of these visible GPUs. It leaves time for `limits_for`."""
    pairs = list(itertools.permutations(indices, 2))
    return by_key(backend, judge_pairs(backend, pairs, _leaving_time(request)))


def claims_past_mask(
    backend: NativeBackend, keys: Sequence[str], deadline: Deadline
) -> tuple[dict[str, str], list[KeyPair]]:
    """Asks a helper that has no mask about these GPUs.

    Returns:
        The PCI address of each GPU that the helper sees, which a cgroup may prevent, and the pairs
        of those that the driver claims.
    """
    faulty = set(known.faults_by_key(backend))
    call = _claims, (backend.vendor.name, keys, faulty)
    addresses, claimed = process.call_once(call, backend.vendor.masking.unmask(), deadline)
    return addresses, claimed


def judge_past_mask(
    backend: NativeBackend,
    claimed: Sequence[KeyPair],
    addresses: Mapping[str, str],
    request: Request,
) -> dict[KeyPair, Outcome]:
    """The outcome of each pair that `claims_past_mask` gave. It leaves time for `limits_for`."""
    return judge_claimed(backend, claimed, addresses, _leaving_time(request))


def _leaving_time(request: Request) -> Request:
    return request._replace(deadline=request.deadline.with_reserve(_DESCRIBING_SECONDS))


def limits_for(
    backend: NativeBackend, outcomes: Mapping[KeyPair, Outcome], deadline: Deadline
) -> Limits:
    """The limits to set after a test. They are the strictest if the links cannot be described."""
    vetoed = [pair for pair, outcome in outcomes.items() if outcome.rule.vetoes]
    if not vetoed:
        return limits.NO_LIMITS
    if not backend.vendor.transfers.collectives.levels:
        return limits.FOR_ANY_FAULT
    described = _describe_pairs(backend, outcomes, deadline)
    if described is None:
        return limits.STRICTEST
    topology, indices = described
    faulty = [indices[pair] for pair in vetoed]
    good = [indices[pair] for pair, outcome in outcomes.items() if outcome.cause is Cause.PASSED]
    return limits.against(backend.vendor, topology, faulty, good)


def pairs_in_reach(
    backend: NativeBackend, faulty: Collection[KeyPair], deadline: Deadline
) -> list[KeyPair]:
    """Those of these pairs that this process's settings may not keep its collective library off."""
    vendor = backend.vendor
    # Most settings are enough for every fault or for none, and then the links do not matter.
    if not faulty or environment.covers(vendor, limits.STRICTEST):
        return []
    if not environment.covers(vendor, limits.FOR_ANY_FAULT):
        return list(faulty)
    described = _describe_pairs(backend, faulty, deadline)
    if described is None:
        return list(faulty)
    topology, indices = described
    in_reach = []
    for pair in faulty:
        needed = limits.loosest_against(vendor, topology, [indices[pair]])
        if not environment.covers(vendor, needed):
            in_reach.append(pair)
    return in_reach


def _describe_pairs(
    backend: NativeBackend, pairs: Collection[KeyPair], deadline: Deadline
) -> tuple[Topology, dict[KeyPair, Pair]] | None:
    """The topology of these pairs' GPUs, and each pair's indices in it. None if that fails."""
    keys = list(dict.fromkeys(itertools.chain.from_iterable(pairs)))
    try:
        topology = _topology_of(backend, keys, deadline.with_reserve(0.2))
    except PeerError as error:
        log.debug("The links are unknown, so no peer access is kept: %s", error)
        return None
    index_of = {key: device.index for key, device in zip(keys, topology.devices, strict=True)}
    return topology, {(a, b): (index_of[a], index_of[b]) for a, b in pairs}


def _topology_of(backend: NativeBackend, keys: Sequence[str], deadline: Deadline) -> Topology:
    """Its devices are in the order of the keys."""
    visible = indices_by_key(backend)
    if visible.keys() >= set(keys):
        indices = [visible[key] for key in keys]
        return Background(lambda: describe(backend, indices)).result(deadline)
    call = _describe, (backend.vendor.name, keys)
    topology: Topology = process.call_once(call, backend.vendor.masking.unmask(), deadline)
    return topology


# The rest runs in a helper that has no mask.


def _backend_over(vendor_name: str, keys: Iterable[str]) -> NativeBackend:
    """A back end whose devices are those of these GPUs that this process can see."""
    vendor = vendors.BY_NAME[vendor_name]
    handles = handles_by_key(vendor)
    return NativeBackend(vendor, [handles[key] for key in keys if key in handles])


def _claims(
    vendor_name: str, keys: Sequence[str], faulty: Collection[KeyPair]
) -> tuple[dict[str, str], list[KeyPair]]:
    backend = _backend_over(vendor_name, keys)
    index_of = indices_by_key(backend)
    claimed = []
    for pair in itertools.permutations(index_of, 2):
        accessor, owner = pair
        # Some drivers try the link to answer, so they are not asked about a faulty one.
        if pair in faulty or backend.can_access(index_of[accessor], index_of[owner]):
            claimed.append((accessor, owner))
    addresses = {key: backend.pci_address(index) or "" for key, index in index_of.items()}
    return addresses, claimed


def _describe(vendor_name: str, keys: Sequence[str]) -> Topology:
    backend = _backend_over(vendor_name, keys)
    if backend.device_count() < len(keys):
        raise PeerError("a GPU has gone since it was tested")
    return describe(backend, range(len(keys)))
