"""What the vLLM and SGLang helpers have in common."""

import itertools
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from _torch_peer import log, vendors
from _torch_peer.errors import DriverError, InvalidDeviceError, PeerError
from _torch_peer.vendor import Vendor

from .._access import driver_claim
from .._backends import registry
from .._compile import untraced
from .._device import resolve
from .._verify import Translate, permits, proves
from ..distributed import GroupTopology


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
    return all(driver_claim(pair, backend.device_type) for pair in pairs)


def is_skipped(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


def has_peers(group: "dist.ProcessGroup") -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def on_one_fabric(peers: GroupTopology) -> bool:
    return all(peers.same_fabric(0, rank) for island in peers.islands for rank in island)


def in_one_clique(peers: GroupTopology) -> bool:
    return on_one_fabric(peers) or (
        peers.all_peers
        and all(
            summary.vendor == "nvidia"
            and peers.same_host(0, rank)
            and peers.link(0, rank).kind in ("nvswitch", "same_card")
            for rank, summary in enumerate(peers._summaries)
        )
    )


def physical_vendor() -> Vendor:
    """Whose physical ids the frameworks mean."""
    version = vars(torch.version)
    candidates = vendors.of_type("cuda")
    built_for = [vendor for vendor in candidates if version.get(vendor.torch_build or "")]
    present = (vendor for vendor in candidates if vendor.has_physical_gpus())
    return built_for[0] if built_for else next(present, candidates[0])


def visible_indices(physical_ids: Sequence[int]) -> list[int]:
    """Torch's index for each physical id."""
    backend = registry.backend_for("cuda")
    visible = {backend.key(index): index for index in range(backend.device_count())}
    try:
        keys = physical_vendor().physical_keys(physical_ids)
    except DriverError as error:
        raise PeerError(f"physical GPU ids cannot be read: {error}") from error
    for physical_id, key in zip(physical_ids, keys, strict=True):
        if key not in visible:
            raise InvalidDeviceError(f"physical GPU {physical_id} is hidden from this process")
    return [visible[key] for key in keys]


def all_on_fast_links(physical_ids: Sequence[int]) -> bool:
    """These ids ignore the mask, and the originals do not start the driver either."""
    if len(physical_ids) < 2:
        return True
    if len(set(physical_ids)) < len(physical_ids):
        raise InvalidDeviceError(f"a GPU is listed more than once in {list(physical_ids)}")
    try:
        return physical_vendor().all_on_fast_links(physical_ids)
    except DriverError as error:
        log.logger().warning("Assuming that there is no NVLink or XGMI: %s", error)
        return False
