"""Sets the variables of this process's NCCL while there is time, and raises once there is not.

NCCL reads its variables once, at a process's first communicator. RCCL and oneCCL stand in its place
on other vendors.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import PeerError
from _torch_peer.evidence import explain, known
from _torch_peer.support import log
from _torch_peer.support.arguments import KeyPair
from _torch_peer.support.deadline import Deadline
from _torch_peer.support.fork import unforkable
from torch_peer._device import resolve_within
from torch_peer._protect import avoided
from torch_peer._verify import judge_for_job, request_by_variable

#: Whether the library may have read its variables. Torch does not tell when a group connects.
has_started = False

# The vetoed pairs that its variables are known to keep it off. Finding that out may take a helper.
_kept_off: set[KeyPair] = set()


def note_start() -> None:
    """Records that this process may have a communicator from now on."""
    global has_started
    has_started = True


def too_late(fault: str, who: str = "this process") -> PeerError:
    """The error for a fault that needs other variables than the library may have read."""
    return PeerError(
        f"{fault}. It is too late to keep NCCL off that pair, as it reads its variables only once "
        f"and {who} may have a communicator already: set TORCH_PEER_PATCH=verify before the job "
        "starts, or start it with 'torch-peer run'"
    )


def set_variables(changes: Mapping[str, str], vetoed: Iterable[KeyPair], fault: str | None) -> None:
    """Makes the changes that keep the library off these pairs. It logs them if given the fault."""
    with unforkable("an import"):
        from _torch_peer.protect import environment, limits

    environment.apply(changes)
    _kept_off.update(vetoed)
    if changes and fault:
        log.logger().warning("torch_peer: set %s, because %s", limits.as_text(changes), fault)


def pair_in_reach(
    backend: NativeBackend, vetoed: Iterable[KeyPair], deadline: Deadline
) -> KeyPair | None:
    """The first of these pairs that the library's present variables let it use, if there is one."""
    with unforkable("an import"):
        from _torch_peer.protect import gpus

    unchecked = [pair for pair in vetoed if pair not in _kept_off]
    in_reach = gpus.pairs_in_reach(backend, unchecked, deadline)
    _kept_off.update(set(unchecked) - set(in_reach))
    return in_reach[0] if in_reach else None


def keep_off_faults(device_type: str, indices: Sequence[int]) -> None:
    """Keeps the library off the faulty pairs among these devices, with no word to other ranks.

    Raises:
        PeerError: if that takes other variables, and the library may have read its own already.
    """
    with unforkable("an import"):
        from _torch_peer.protect import environment, gpus

    request = request_by_variable()
    backend, _ = resolve_within(request.deadline, indices, device_type)
    if not isinstance(backend, NativeBackend):
        return
    if avoided.is_verifying:
        outcomes = judge_for_job(backend, list(itertools.permutations(indices, 2)), request)
    else:
        outcomes = known.faults(backend, indices)
    by_key = gpus.by_key(backend, outcomes)
    vetoed = [pair for pair, outcome in by_key.items() if outcome.rule.vetoes]
    if not vetoed:
        return

    def in_words(pair: KeyPair) -> str:
        index_of = gpus.indices_by_key(backend)
        device, peer = (f"{device_type}:{index_of[key]}" for key in pair)
        return f"from {device} to {peer}, {explain.reason_for(by_key[pair])}"

    if not has_started:
        needed = gpus.limits_for(backend, by_key, request.deadline)
        changes = environment.changes_for(backend.vendor, needed)
        set_variables(changes, vetoed, fault=in_words(vetoed[0]))
    elif in_reach := pair_in_reach(backend, vetoed, request.deadline):
        raise too_late(in_words(in_reach))
