"""Hands the faults that this process has found to the program that it is about to become.

The cache does that as a rule. The program could not always find them again by itself: once it has
a context on an exclusive GPU, no helper can test that GPU.
"""

import os
import tempfile
from collections.abc import Mapping

from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import DeadlineError, PeerError
from _torch_peer.evidence import notices
from _torch_peer.evidence.cache import Cache
from _torch_peer.evidence.rules import Outcome
from _torch_peer.evidence.store import evidence_for
from _torch_peer.support import settings
from _torch_peer.support.arguments import KeyPair
from _torch_peer.support.deadline import Background, Deadline


def are_faults_cached(
    backend: NativeBackend, outcomes: Mapping[KeyPair, Outcome], deadline: Deadline
) -> bool:
    """Whether another process would learn of every fault among these outcomes."""
    faults = {pair: outcome for pair, outcome in outcomes.items() if outcome.is_fault}
    if not faults:
        return True
    evidence = evidence_for(backend)
    cache = Cache(evidence.scope)
    inherited = set(evidence.inherited.values())  # each process works those out from the cache

    def look() -> bool:
        missing = {pair for pair, fault in faults.items() if fault not in inherited}
        for pair, cached in cache.read():
            if pair in faults and cached.is_fault and cached.found_at >= faults[pair].found_at:
                missing.discard(pair)
        return not missing and notices.are_posted()

    try:
        return Background(look).result(deadline.at_most(notices.DISK_SECONDS))
    except DeadlineError:
        return False


def move_to_private_cache(backend: NativeBackend, outcomes: Mapping[KeyPair, Outcome]) -> str:
    """Saves the outcomes in a new folder, sets TORCH_PEER_CACHE_DIR to it, and returns it.

    Raises:
        PeerError: if no temporary folder can be written either. The variable is then as it was.
    """
    try:
        folder = tempfile.mkdtemp(prefix="torch_peer-")
    except OSError as error:
        raise PeerError(f"no temporary folder can be made: {error}") from error
    before = os.environ.get(settings.CACHE_DIR)
    os.environ[settings.CACHE_DIR] = folder

    evidence = evidence_for(backend)
    # With the faults of hidden GPUs, which the program would have read in the old folder.
    known = {**outcomes, **evidence.faults}
    for key, fault in evidence.gpu_faults.items():
        known[key, key] = fault
    cache = Cache(evidence.scope)
    if cache.post_notice() and cache.write(known.items()):
        return folder

    if before is None:
        del os.environ[settings.CACHE_DIR]
    else:
        os.environ[settings.CACHE_DIR] = before
    raise PeerError(f"{folder!r} cannot be written")
