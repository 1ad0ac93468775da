"""Tests a job's GPUs on one host, masked or not, and works out the limits that they need."""

import itertools
from collections.abc import Collection, Mapping, Sequence

from .. import known, log, vendors
from ..deadline import Background, Deadline
from ..describe import describe
from ..errors import PeerError
from ..helper import process
from ..model import Topology
from ..native import NativeBackend, handles_by_key
from ..verify import rules, run
from ..verify.cache import KeyPair
from ..verify.rules import Cause, Finding, Request
from . import limits
from .limits import Limits

# Of the timeout, for describing the links once a fault has been found.
_DESCRIBING_SECONDS = 3.0


def indices_by_key(backend: NativeBackend) -> dict[str, int]:
    return {backend.key(index) or "": index for index in range(backend.device_count())}


def claims_past_mask(
    backend: NativeBackend, keys: Sequence[str], deadline: Deadline
) -> tuple[dict[str, str], list[KeyPair]]:
    """The PCI addresses of those GPUs that only a mask hides, if anything, and their claims."""
    call = _claims, (backend.vendor.name, keys, set(known.faults_by_key(backend)))
    addresses, claimed = process.call_once(call, backend.vendor.unmask(), deadline)
    return addresses, claimed


def judge_visible(
    backend: NativeBackend, indices: Sequence[int], request: Request
) -> dict[KeyPair, Finding]:
    findings = run.judge(backend, list(itertools.permutations(indices, 2)), _leaving_time(request))
    return {(backend.key(a) or "", backend.key(b) or ""): f for (a, b), f in findings.items()}


def judge_claimed(
    backend: NativeBackend,
    claimed: Sequence[KeyPair],
    addresses: Mapping[str, str],
    request: Request,
) -> dict[KeyPair, Finding]:
    return run.judge_claimed(backend, claimed, addresses, _leaving_time(request))


def _leaving_time(request: rules.Request) -> rules.Request:
    return request._replace(deadline=request.deadline.with_reserve(_DESCRIBING_SECONDS))


def limits_for(
    backend: NativeBackend, findings: Mapping[KeyPair, Finding], deadline: Deadline
) -> Limits:
    vetoed = {pair for pair, finding in findings.items() if finding.rule.vetoes}
    if not vetoed:
        return limits.NO_LIMITS
    if not backend.vendor.collectives.levels:
        return limits.STRICTEST
    keys = list(dict.fromkeys(key for pair in findings for key in pair))
    try:
        topology = _topology_of(backend, keys, deadline.with_reserve(0.2))
    except PeerError as error:
        log.debug("The links are unknown, so no peer access is kept: %s", error)
        return limits.STRICTEST
    position = {key: number for number, key in enumerate(keys)}
    faulty = {(position[a], position[b]) for a, b in vetoed}
    passed = (pair for pair, finding in findings.items() if finding.cause is Cause.PASSED)
    good = {(position[a], position[b]) for a, b in passed}
    return limits.against(backend.vendor, topology, faulty, good)


def _topology_of(backend: NativeBackend, keys: Sequence[str], deadline: Deadline) -> Topology:
    visible = indices_by_key(backend)
    if visible.keys() >= set(keys):
        indices = [visible[key] for key in keys]
        return Background(lambda: describe(backend, indices)).result(deadline)
    call = _describe, (backend.vendor.name, keys)
    topology: Topology = process.call_once(call, backend.vendor.unmask(), deadline)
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
