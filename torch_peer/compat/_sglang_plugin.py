"""What TORCH_PEER_PATCH does to SGLang."""

from typing import Any

import torch

from . import _plugin, _shared, sglang
from ._plugin import module, recognised


def install(verify: bool) -> None:
    """It raises, and changes nothing, unless it knows every helper."""
    if not (torch.version.cuda or torch.version.hip):
        return
    utils = module("sglang.srt.distributed.device_communicators.custom_all_reduce_utils")
    is_skipped = module("sglang.srt.environ").envs.SGLANG_SKIP_P2P_CHECK.get

    def can_p2p(rank: int, world_size: int) -> bool:
        # Without --enable-p2p-check, SGLang puts a constant in place of its test.
        is_enabled = utils.gpu_p2p_access_check is sglang.gpu_p2p_access_check
        return _plugin.can_p2p(rank, world_size, (verify or is_enabled) and not is_skipped())

    def is_full_nvlink(physical_device_ids: list[int], world_size: int) -> bool:
        return _plugin.on_fast_links(physical_device_ids)

    def is_one_nvlink_clique(group: Any, device: torch.device) -> bool:
        if torch.version.hip:
            return False
        peers = _plugin.agree(group, device, verify and not is_skipped())
        return peers is not None and peers.all_peers and _shared.in_one_clique(peers)

    name = "can_use_custom_all_reduce_with_nvlink"
    set_up = recognised(utils, name, "group", "device", may_have_more=True)
    _plugin.replace_everywhere(
        {
            set_up: _plugin.noting_group(set_up),
            recognised(utils, "can_p2p", "rank", "world_size"): can_p2p,
            recognised(utils, "gpu_p2p_access_check", "src", "tgt"): sglang.gpu_p2p_access_check,
            recognised(
                utils, "can_actually_p2p", "batch_src", "batch_tgt"
            ): sglang.can_actually_p2p,
            recognised(
                utils, "is_full_nvlink", "physical_device_ids", "world_size"
            ): is_full_nvlink,
            recognised(utils, "is_one_nvlink_clique", "group", "device"): is_one_nvlink_clique,
        }
    )
