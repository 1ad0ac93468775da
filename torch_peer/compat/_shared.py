"""What the vLLM and SGLang helpers have in common."""

import itertools
import logging
import operator
import os
from collections.abc import Sequence

import torch

from .._access import ask
from .._backends import registry
from .._device import resolve
from .._errors import DriverError, InvalidDeviceError, PeerError
from .._proof import is_vetoed, verified_once, verify_peer_access
from .._topology import nvml

logger = logging.getLogger("torch_peer")


def can_actually_p2p(batch_src: Sequence[int], batch_tgt: Sequence[int]) -> Sequence[bool]:
    """For each pair, whether ``tgt`` verifiably reads and writes memory on ``src``."""
    if len(batch_src) != len(batch_tgt):
        raise PeerError(f"the batches differ in length: {len(batch_src)} and {len(batch_tgt)}")
    if len(batch_src) == 0:
        return []
    owners, accessors = (resolve(list(batch))[1] for batch in (batch_src, batch_tgt))
    result = verify_peer_access(sorted({*owners, *accessors}))
    return [
        owner == accessor or result[accessor, owner].status == "verified"
        for owner, accessor in zip(owners, accessors, strict=True)
    ]


def verified_both_ways(device: int, peer: int) -> bool:
    backend, (a, b) = resolve((device, peer))
    if a == b:
        return True
    result = verified_once(backend.device_type)
    return result[a, b].status == result[b, a].status == "verified"


def reaches_all(rank: int, devices: Sequence[int], skip_variable: str) -> bool:
    """Whether devices[rank] and each other device reach each other, with no fault found."""
    if not 0 <= rank < len(devices):
        raise InvalidDeviceError(f"rank {rank} is out of range for a world size of {len(devices)}")
    if len(devices) == 1:
        return True
    backend, indices = resolve(devices)
    own = indices.pop(rank)
    pairs = [pair for peer in indices for pair in ((own, peer), (peer, own))]
    if not all(ask(pair, backend.device_type) for pair in pairs):
        return False
    skip_test = os.environ.get(skip_variable, "").lower() in ("1", "true")
    return skip_test or not any(is_vetoed(backend.device_type, *pair) for pair in pairs)


def _physical_gpu(physical_id: int) -> nvml.Gpu:
    gpu = nvml.Gpu.with_nvml_index(operator.index(physical_id))
    if gpu is None:
        raise InvalidDeviceError(f"NVML has no GPU {physical_id}: use the ids of 'nvidia-smi -L'")
    return gpu


def visible_indices(physical_ids: Sequence[int]) -> list[int]:
    """Torch's index for each of NVML's."""
    backend = registry.backend_for("cuda")
    visible = {backend.identity(index).uuid: index for index in range(backend.device_count())}
    with nvml.session() as has_nvml:
        if not has_nvml:
            raise PeerError("physical GPU ids are NVML's, and NVML is not available here")
        uuids = [_physical_gpu(physical_id).uuid[-36:] for physical_id in physical_ids]
    for physical_id, uuid in zip(physical_ids, uuids, strict=True):
        if uuid not in visible:
            raise InvalidDeviceError(f"physical GPU {physical_id} is hidden from this process")
    return [visible[uuid] for uuid in uuids]


def all_on_nvlink(physical_ids: Sequence[int]) -> bool:
    """From NVML alone: these ids ignore the mask, and the originals do not start CUDA either."""
    if len(physical_ids) < 2:
        return True
    if len(set(physical_ids)) < len(physical_ids):
        raise InvalidDeviceError(f"a GPU is listed more than once in {list(physical_ids)}")
    try:
        with nvml.session() as has_nvml:
            if not has_nvml or torch.version.hip:
                raise DriverError("NVML is not available")
            gpus = [_physical_gpu(physical_id) for physical_id in physical_ids]
            return all(
                a.path_to(b).kind in ("nvlink", "nvswitch") and a.grants(b) and b.grants(a)
                for a, b in itertools.combinations(gpus, 2)
            )
    except DriverError as error:
        logger.warning("Assuming that there is no NVLink: %s", error)
        return False
