"""The faults that stand, for callers that do not test. Where there are none, it loads nothing."""

from __future__ import annotations

import _thread
import os
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import DriverError, PeerError
from _torch_peer.evidence import notices
from _torch_peer.support import log, settings
from _torch_peer.support.arguments import Pair
from _torch_peer.support.deadline import Background, Deadline
from _torch_peer.support.fork import unforkable

if TYPE_CHECKING:
    from _torch_peer.evidence.rules import Outcome
    from _torch_peer.evidence.store import Evidence
    from _torch_peer.support.arguments import KeyPair

#: Each back end that has a watching thread, with the id of the process that the thread is in.
_watched: set[tuple[int, Backend]] = set()
#: A look at the disk that did not end in time. There is no other until it does.
_stuck_look: Background[bool] | None = None


def faults(backend: Backend, indices: Iterable[int]) -> dict[Pair, Outcome]:
    """Returns those among these devices, whichever of the user's processes found them.

    The fault of a GPU stands against each of its pairs that the driver claims.
    """
    evidence = _loaded(backend)
    if not evidence or not (evidence.faults or evidence.gpu_faults):
        return {}
    index_of = _index_of(backend, indices)
    among = {}
    for (accessor, owner), fault in _pair_faults(backend, evidence, index_of).items():
        if accessor in index_of and owner in index_of:
            among[index_of[accessor], index_of[owner]] = fault
    return dict(sorted(among.items()))


def faults_by_key(backend: Backend) -> dict[KeyPair, Outcome]:
    """Returns all of the host's, hidden GPUs' too."""
    evidence = _loaded(backend)
    if not evidence:
        return {}
    if not evidence.gpu_faults:
        return evidence.faults.copy()
    return _pair_faults(backend, evidence, _index_of(backend, range(backend.device_count())))


def gpu_faults(backend: Backend, indices: Iterable[int]) -> dict[int, Outcome]:
    """Returns the faults that stand against these devices themselves, with or without peers."""
    evidence = _loaded(backend)
    by_key = evidence.gpu_faults.copy() if evidence else {}
    if not by_key:
        return {}
    index_of = _index_of(backend, indices)
    return {index: by_key[key] for key, index in index_of.items() if key in by_key}


def why_unknown(backend: Backend) -> str | None:
    """Returns why faults may stand that the functions above do not give, if that is so."""
    _, problem = _load(backend)
    return problem


def _loaded(backend: Backend) -> Evidence | None:
    """Returns the evidence with what other processes have found, unless it can hold no fault."""
    evidence, problem = _load(backend)
    if problem:
        log.warn_once(problem, problem)
    return evidence


def _load(backend: Backend) -> tuple[Evidence | None, str | None]:
    if not isinstance(backend, NativeBackend):
        return None, None
    if not may_have_faults():
        return None, _stuck_disk() if _is_look_stuck() else None
    evidence = _evidence_for(backend)
    if not evidence.load(Deadline(notices.DISK_SECONDS)):
        return evidence, _stuck_disk()
    return evidence, _lost_faults() if evidence.has_lost_faults else None


def _index_of(backend: Backend, indices: Iterable[int]) -> dict[str, int]:
    return {backend.key(index) or "": index for index in indices}


def _pair_faults(
    backend: Backend, evidence: Evidence, index_of: dict[str, int]
) -> dict[KeyPair, Outcome]:
    """Returns the pairs' own faults, and those that the GPUs of `index_of` give their pairs."""
    found = evidence.faults.copy()
    for faulty in index_of.keys() & evidence.gpu_faults.copy():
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


def may_have_faults() -> bool:
    """Whether the evidence is worth reading. It does not start a driver."""
    global _stuck_look
    if notices.fingerprint():
        return True
    if _is_look_stuck():
        return False
    look = Background(notices.are_posted)
    limit = Deadline(notices.DISK_SECONDS)
    if look.ends_by(limit):
        return look.result(limit)
    _stuck_look = look
    log.warn_once(_stuck_disk(), _stuck_disk())
    return False


def _is_look_stuck() -> bool:
    return _stuck_look is not None and _stuck_look.is_running()


def watch(backend: Backend) -> None:
    """From now on, what other processes find reaches `notices.listeners` without any call.

    Remembered answers, compiled code and direct copies run none of our code that could look.
    """
    entry = os.getpid(), backend
    if isinstance(backend, NativeBackend) and entry not in _watched:
        _watched.add(entry)
        # A daemon, like `threading`'s. That one would hold the first query up until it had begun.
        _thread.start_new_thread(_watch, (backend,))


def _watch(backend: NativeBackend) -> None:
    while True:
        time.sleep(notices.WATCH_SECONDS)
        if not (notices.fingerprint() or notices.are_posted()):
            continue
        try:
            _evidence_for(backend).load_however_slow()
        except PeerError:
            # A fault stands, and the driver cannot tell us where, as after a fork. This drops
            # the remembered answers, so that the next caller looks, and gets the driver's error.
            notices.note_vetoes("unread", frozenset({"unread"}))
        else:
            notices.note_vetoes("unread", frozenset())


def _evidence_for(backend: NativeBackend) -> Evidence:
    with unforkable("an import"):
        from _torch_peer.evidence.store import evidence_for
    return evidence_for(backend)


def _stuck_disk() -> str:
    return (
        f"{settings.cache_folder()!r} does not answer, so the faults that other processes have "
        "found are not known: set TORCH_PEER_CACHE_DIR to a local folder"
    )


def _lost_faults() -> str:
    return (
        f"a fault has been found on this host, and its record in {settings.cache_folder()!r} is "
        "damaged or gone: run 'torch-peer --verify' to find it again"
    )
