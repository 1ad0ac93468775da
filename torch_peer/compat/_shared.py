"""What the vLLM and SGLang helpers have in common."""

import itertools
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from _torch_peer.describe import usable
from _torch_peer.drivers.choice import with_physical_ids
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import DriverError, InvalidDeviceError, PeerError
from _torch_peer.evidence import explain, known
from _torch_peer.evidence.rules import Outcome
from _torch_peer.protect import gpus
from _torch_peer.support import log
from _torch_peer.support.arguments import KeyPair
from _torch_peer.trials.verify import no_test_for
from torch_peer._access import answer
from torch_peer._backends import choice, registry
from torch_peer._compile import untraced
from torch_peer._device import resolve, resolve_within
from torch_peer._verify import Translate, permits, proves, request_by_variable
from torch_peer.distributed import GroupTopology


@untraced
def can_actually_p2p(batch_src: Sequence[int], batch_tgt: Sequence[int]) -> Sequence[bool]:
    """For each pair, whether ``tgt`` verifiably reads and writes memory on ``src``."""
    if len(batch_src) != len(batch_tgt):
        raise PeerError(f"the batches differ in length: {len(batch_src)} and {len(batch_tgt)}")
    return proves(list(zip(batch_tgt, batch_src, strict=True))) if len(batch_src) else []


@untraced
def verified_both_ways(device: int, peer: int, translate: Translate = list) -> bool:
    return all(proves([(device, peer), (peer, device)], translate))


@untraced
def all_reach_each_other(
    rank: int, world_size: int, verify: bool, translate: Translate = list
) -> bool:
    """Every pair counts, not only the rank's own: ranks that disagree hang in a collective."""
    if not 0 <= rank < world_size:
        raise InvalidDeviceError(f"rank {rank} is out of range for a world size of {world_size}")
    if world_size == 1:
        return True
    if verify:
        return permits(range(world_size), translate=translate)
    backend, indices = resolve(translate(range(world_size)))
    pairs = itertools.permutations(indices, 2)
    return all(answer(pair, backend.device_type) for pair in pairs)


def is_skipped(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


def has_peers(group: "dist.ProcessGroup") -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def on_one_fabric(peers: GroupTopology) -> bool:
    """And with no veto between any two ranks."""
    ranks = (rank for island in peers.islands for rank in island)
    return all(peers.same_fabric(0, rank) for rank in ranks) and not peers.first_veto()


def in_one_clique(peers: GroupTopology) -> bool:
    return on_one_fabric(peers) or (
        peers.all_peers
        and all(
            peers.vendor(rank) == "nvidia"
            and peers.same_host(0, rank)
            and peers.link(0, rank).kind in ("nvswitch", "same_card")
            for rank in range(peers.size)
        )
    )


def physical_vendor() -> Vendor:
    """Whose physical ids the frameworks mean."""
    return with_physical_ids("cuda", vars(torch.version))


def visible_indices(physical_ids: Sequence[int]) -> list[int]:
    """Torch's index for each physical id."""
    backend = registry.backend_for("cuda")
    visible = {backend.key(index): index for index in range(backend.device_count())}
    try:
        keys = physical_vendor().masking.physical_keys(physical_ids)
    except DriverError as error:
        raise PeerError(f"physical GPU ids cannot be read: {error}") from error
    for physical_id, key in zip(physical_ids, keys, strict=True):
        if key not in visible:
            raise InvalidDeviceError(f"physical GPU {physical_id} is hidden from this process")
    return [visible[key] for key in keys]


def all_on_fast_links(physical_ids: Sequence[int], verify: bool = False) -> bool:
    """These ids ignore the mask. As in the originals, the driver is not started, unless to test."""
    return all_wired_by_fast_links(physical_ids) and not _has_veto(physical_ids, verify)


def all_wired_by_fast_links(physical_ids: Sequence[int]) -> bool:
    """Whatever a test has found."""
    if len(physical_ids) < 2:
        return True
    if len(set(physical_ids)) < len(physical_ids):
        raise InvalidDeviceError(f"a GPU is listed more than once in {list(physical_ids)}")
    try:
        return physical_vendor().masking.all_on_fast_links(physical_ids)
    except DriverError as error:
        log.logger().warning("Assuming that there is no NVLink or XGMI: %s", error)
        return False


def _has_veto(physical_ids: Sequence[int], verify: bool) -> bool:
    if len(physical_ids) < 2 or not (verify or known.may_have_faults()):
        return False
    vendor = physical_vendor()
    id_of = dict(zip(vendor.masking.physical_keys(physical_ids), physical_ids, strict=True))
    if verify:
        outcomes = _tested(list(id_of))
    elif choice.is_started("cuda"):
        outcomes = known.faults_by_key(registry.backend_for("cuda"))
    else:
        outcomes = usable.faults_in_helper(vendor)
    for (a, b), outcome in outcomes.items():
        if outcome.rule.vetoes and a in id_of and b in id_of:
            explain.warn_of_veto(f"GPU {id_of[a]} to GPU {id_of[b]}", explain.reason_for(outcome))
            return True
    explain.warn_untested(
        outcomes.values(), explain.BY_VARIABLE, "a link rests on the driver's word"
    )
    return False


def _tested(keys: Sequence[str]) -> dict[KeyPair, Outcome]:
    request = request_by_variable()
    backend, _ = resolve_within(request.deadline, (), "cuda")
    if not isinstance(backend, NativeBackend):
        return {(keys[0], keys[1]): no_test_for(backend)}
    visible = gpus.indices_by_key(backend)
    if visible.keys() >= set(keys):
        return gpus.judge_visible(backend, [visible[key] for key in keys], request)
    addresses, claimed = gpus.claims_past_mask(backend, keys, request.deadline)
    return gpus.judge_past_mask(backend, claimed, addresses, request)
