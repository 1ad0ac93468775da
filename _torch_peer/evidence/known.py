"""The faults that stand, for callers that do not test. Where there are none, it reads nothing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import DeadlineError, DriverError, PeerError
from _torch_peer.evidence import notices
from _torch_peer.evidence.notices import Gap, out_of_reach
from _torch_peer.support import settings
from _torch_peer.support.arguments import Pair
from _torch_peer.support.deadline import Background, Deadline
from _torch_peer.support.fork import unforkable

if TYPE_CHECKING:
    from _torch_peer.evidence.rules import Outcome
    from _torch_peer.evidence.store import Evidence
    from _torch_peer.support.arguments import KeyPair


def faults(backend: Backend, indices: Iterable[int]) -> dict[Pair, Outcome]:
    """Returns those among these devices, whichever of the user's processes found them.

    The fault of a GPU stands against each of its pairs that the driver claims.
    """
    evidence = _loaded(backend)
    return pairs_among(backend, evidence, indices) if evidence else {}


def faults_after_notice(backend: NativeBackend, indices: Iterable[int]) -> dict[Pair, Outcome]:
    """As `faults`, for a caller to whom `notices.may_have_faults` has just said yes."""
    return pairs_among(backend, _up_to_date(backend), indices)


def faults_by_key(backend: Backend) -> dict[KeyPair, Outcome]:
    """Returns all of the host's, hidden GPUs' too."""
    evidence = _loaded(backend)
    if not evidence:
        return {}
    if not evidence.against_gpus():
        return evidence.against_pairs()
    return _pair_faults(backend, evidence, _index_of(backend, range(backend.device_count())))


def gpu_faults(backend: Backend, indices: Iterable[int]) -> dict[int, Outcome]:
    """Returns the faults that stand against these devices themselves, with or without peers."""
    evidence = _loaded(backend)
    return gpus_among(backend, evidence, indices) if evidence else {}


def pairs_among(
    backend: Backend, evidence: Evidence, indices: Iterable[int]
) -> dict[Pair, Outcome]:
    """As `faults`, by what has been loaded."""
    if not (evidence.faults or evidence.gpu_faults):
        return {}
    index_of = _index_of(backend, indices)
    among = {}
    for (accessor, owner), fault in _pair_faults(backend, evidence, index_of).items():
        if accessor in index_of and owner in index_of:
            among[index_of[accessor], index_of[owner]] = fault
    return dict(sorted(among.items()))


def gpus_among(backend: Backend, evidence: Evidence, indices: Iterable[int]) -> dict[int, Outcome]:
    """As `gpu_faults`, by what has been loaded."""
    by_key = evidence.against_gpus()
    if not by_key:
        return {}
    index_of = _index_of(backend, indices)
    return {index: by_key[key] for key, index in index_of.items() if key in by_key}


def _loaded(backend: Backend) -> Evidence | None:
    """Returns the evidence with what other processes have found, unless it can hold no fault."""
    if not isinstance(backend, NativeBackend) or not notices.may_have_faults():
        return None
    return _up_to_date(backend)


def _up_to_date(backend: NativeBackend) -> Evidence:
    evidence = _evidence_for(backend)
    notices.warn_of(load(evidence, Deadline(notices.DISK_SECONDS)))
    return evidence


def load(evidence: Evidence, limit: Deadline) -> Gap | None:
    """Merges in what other processes have found, and returns why faults may be missing from it."""
    if not evidence.load(limit):
        return out_of_reach("does not answer")
    try:
        if not Background(evidence.has_lost_faults).result(limit):
            return None
    except DeadlineError:
        return out_of_reach("does not answer")
    except OSError as error:
        return out_of_reach(f"cannot be read ({error.strerror})")
    folder = settings.cache_folder()
    return (
        f"a fault has been found on this host, and its record in {folder!r} is damaged or gone",
        "run 'torch-peer check --measure' with all of the host's GPUs visible, to find it again",
    )


def _index_of(backend: Backend, indices: Iterable[int]) -> dict[str, int]:
    return {backend.key(index) or "": index for index in indices}


def _pair_faults(
    backend: Backend, evidence: Evidence, index_of: dict[str, int]
) -> dict[KeyPair, Outcome]:
    """Returns the pairs' own faults, and those that the GPUs of `index_of` give their pairs."""
    found = evidence.against_pairs()
    for faulty in index_of.keys() & evidence.against_gpus():
        for other in index_of.keys() - {faulty}:
            for accessor, owner in ((faulty, other), (other, faulty)):
                if (accessor, owner) in found:
                    continue
                fault = evidence.fault_of((accessor, owner))
                if fault and _may_claim(backend, index_of[accessor], index_of[owner]):
                    found[accessor, owner] = fault
    return found


def _may_claim(backend: Backend, device: int, peer: int) -> bool:
    """Callers take a faulty pair for a claimed one, so a pair without access must not be one."""
    try:
        return backend.remembered_claim(device, peer)
    except DriverError:  # as it may well be about a faulty GPU
        return True


def catch_up(backend: NativeBackend) -> None:
    """Takes in what other processes have found, for a thread that nobody waits for."""
    try:
        _evidence_for(backend).load_however_slow()
    except PeerError:
        # A fault stands, and the driver cannot tell us where, as after a fork. This drops the
        # remembered answers, so that the next caller looks, and gets the driver's error.
        notices.note_vetoes("unread", frozenset({"unread"}))
    else:
        notices.note_vetoes("unread", frozenset())


def _evidence_for(backend: NativeBackend) -> Evidence:
    with unforkable("an import"):
        from _torch_peer.evidence.store import evidence_for
    return evidence_for(backend)
