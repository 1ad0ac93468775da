"""Verifies pairs: from the cache where it can, by a probe where it must."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import _C
from .._backends.base import Backend, Identity
from .._backends.native import NativeBackend
from .._device import backend_of, resolve_set
from .._errors import PeerError
from .._fork import unforkable
from .bounded import call_within, map_within
from .cache import Cache, Key
from .model import FAULTY, OUT_OF_TIME, Verdict, Verification

Progress = Callable[[int, int], None]

_UNSUPPORTED = Verdict("unsupported", "the driver gives no access, so there is nothing to test")
_MIG = Verdict("inconclusive", "the test shares memory by IPC, which cannot cross MIG instances")
_QUERY_HUNG = Verdict("timeout", "asking the driver about this pair: no answer")


class Limits(NamedTuple):
    timeout: float
    refresh: bool
    began: float  # on the wall clock, which other processes share
    deadline: float

    @staticmethod
    def starting_now(timeout: float, refresh: bool = False) -> "Limits":
        return Limits(timeout, refresh, time.time(), time.monotonic() + timeout)

    @property
    def step_timeout(self) -> float:
        """A healthy step takes milliseconds. A hung one must leave time for the other pairs."""
        return min(max(self.timeout / 10, 1.5), self.timeout / 4, 10.0)


def verify_devices(
    devices: Sequence[object] | None,
    device_type: object,
    limits: Limits,
    progress: Progress | None = None,
) -> Verification:
    if call_within(lambda: backend_of(devices or (), device_type), limits.deadline) is None:
        raise PeerError(f"the GPU driver did not start within {limits.timeout:g} s")
    backend, indices = resolve_set(devices, device_type)
    pairs = list(itertools.permutations(indices, 2))
    # On xpu, even asking can run a copy between the two GPUs.
    claims, stuck = map_within(
        lambda pair: backend.can_access(*pair), pairs, limits.step_timeout, limits.deadline
    )
    verdicts = {pair: _UNSUPPORTED if pair in claims else OUT_OF_TIME for pair in pairs}
    verdicts.update(dict.fromkeys(stuck, _QUERY_HUNG))
    claimed = [pair for pair in pairs if claims.get(pair)]
    is_native = isinstance(backend, NativeBackend)
    uuids = {i: (backend.identity(i).uuid if is_native else None) or str(i) for i in indices}
    found = verify_pairs(backend, [(uuids[a], uuids[b]) for a, b in claimed], limits, progress)
    verdicts.update({(a, b): found[uuids[a], uuids[b]] for a, b in claimed})
    return Verification(backend.device_type, tuple(indices), verdicts)


def verify_pairs(
    backend: Backend, pairs: Sequence[Key], limits: Limits, progress: Progress | None = None
) -> dict[Key, Verdict]:
    """Tests (accessor, owner) UUIDs that the driver claims, even if a mask hides them here."""
    if not pairs or not isinstance(backend, NativeBackend):
        reason = f"there is no transfer test for devices that {backend.source} answers for"
        return dict.fromkeys(pairs, Verdict("inconclusive", reason))
    cache = Cache(backend.device_type, _C.driver_identity(backend.device_type))
    known = cache.read(limits.began, limits.refresh)
    if not known.keys() >= set(pairs):
        with cache.turn(limits.deadline) as in_time:
            known = cache.read(limits.began, limits.refresh)
            missing = [pair for pair in pairs if pair not in known]
            if missing and in_time:
                found = _probe(backend, missing, limits, progress)
                cache.write(found)
                known.update(found)
    return {pair: known.get(pair, OUT_OF_TIME) for pair in pairs}


def _probe(
    backend: NativeBackend, pairs: Sequence[Key], limits: Limits, progress: Progress | None
) -> dict[Key, Verdict]:
    with unforkable("an import"):  # a cached answer needs none of these
        from .._helper.process import environment_with
        from .._topology.wiring import open_wiring
        from .hints import advice
        from .probe import Probe

    uuids = list(dict.fromkeys(uuid for pair in pairs for uuid in pair))
    identities = {n: Identity(uuid=uuid) for n, uuid in enumerate(uuids)}

    def print_uuids(use_nvml: bool) -> dict[str, str]:
        with open_wiring(backend, identities, use_nvml) as wiring:
            return {uuid: wiring.printed_uuid(n) or uuid for n, uuid in enumerate(uuids)}

    patience = min(limits.deadline, time.monotonic() + limits.step_timeout)
    printed = call_within(lambda: print_uuids(True), patience) or print_uuids(False)
    migs = {uuid for uuid in uuids if printed[uuid].startswith("MIG-")}
    verdicts = {pair: _MIG for pair in pairs if migs.intersection(pair)}

    if backend.device_type == "cuda":
        mask = ",".join(printed[uuid] for uuid in uuids if uuid not in migs)
        environment = environment_with(CUDA_VISIBLE_DEVICES=mask)
    elif {backend.uuid(index) for index in range(backend.device_count())}.issuperset(uuids):
        environment = environment_with()
    else:
        environment = environment_with(ZE_AFFINITY_MASK=None)

    probe = Probe(backend.device_type, uuids, environment, limits.step_timeout, progress)
    probe.run(
        [(uuids.index(a), uuids.index(b)) for a, b in pairs if (a, b) not in verdicts],
        limits.deadline,
    )
    for (a, b), verdict in probe.verdicts.items():
        if verdict.status in FAULTY:
            addresses = [address for gpu in (a, b) if (address := probe.pci_addresses.get(gpu))]
            reason = f"{verdict.reason}. {advice(verdict.status, addresses)}"
            if verdict.status == "corrupt":
                reason += ". This verdict is cached: after a fix, pass refresh=True"
            verdict = dataclasses.replace(verdict, reason=reason)
        verdicts[uuids[a], uuids[b]] = verdict
    return verdicts
