"""What TORCH_PEER_PATCH does to SGLang."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_peer.compat import _plugin, _shared, sglang
from torch_peer.compat._plugin import module, recognised

_FUSION_IS_UNAVAILABLE = "_flashinfer_allreduce_unavailable"


def install(verify: bool) -> None:
    """It raises, and changes nothing, unless it knows every helper."""
    if not (torch.version.cuda or torch.version.hip):
        return
    utils = module("sglang.srt.distributed.device_communicators.custom_all_reduce_utils")

    def is_testing() -> bool:
        # Without --enable-p2p-check, SGLang puts a constant in place of its test.
        is_enabled = utils.gpu_p2p_access_check is sglang.gpu_p2p_access_check
        return (verify or is_enabled) and not _shared.is_skipped("SGLANG_SKIP_P2P_CHECK")

    def can_p2p(rank: int, world_size: int) -> bool:
        return _plugin.can_p2p(rank, world_size, is_testing())

    def is_full_nvlink(physical_device_ids: list[int], world_size: int) -> bool:
        return _plugin.on_fast_links(physical_device_ids, is_testing())

    def is_one_nvlink_clique(group: Any, device: torch.device) -> bool:
        if torch.version.hip:
            return False
        peers = _plugin.agree(group, device, is_testing())
        return peers is not None and peers.all_peers and _shared.in_one_clique(peers)

    name = "can_use_custom_all_reduce_with_nvlink"
    set_up = recognised(utils, name, "group", "device", may_have_more=True)
    replacements: dict[Any, Any] = {
        set_up: _plugin.noting_group(set_up),
        recognised(utils, "can_p2p", "rank", "world_size"): can_p2p,
        recognised(utils, "gpu_p2p_access_check", "src", "tgt"): sglang.gpu_p2p_access_check,
        recognised(utils, "can_actually_p2p", "batch_src", "batch_tgt"): sglang.can_actually_p2p,
        recognised(utils, "is_full_nvlink", "physical_device_ids", "world_size"): is_full_nvlink,
    }
    if hasattr(utils, "is_one_nvlink_clique"):  # after SGLang 0.5.15
        theirs = recognised(utils, "is_one_nvlink_clique", "group", "device")
        replacements[theirs] = is_one_nvlink_clique
    groups = module("sglang.srt.distributed.parallel_state")
    coordinator = recognised(groups, "GroupCoordinator", "group_ranks", may_have_more=True)

    _plugin.replace_everywhere(replacements)
    coordinator.__init__ = _vetoing_all_reduces(coordinator.__init__, is_testing)
    _plugin.note_patched("sglang")


def _vetoing_all_reduces(set_up: Any, is_testing: Callable[[], bool]) -> Any:
    """FlashInfer's fused all-reduce asks no helper, and neither do those of ROCm."""

    @functools.wraps(set_up)
    def set_up_and_veto(self: Any, *arguments: Any, **keywords: Any) -> None:
        set_up(self, *arguments, **keywords)
        is_tensor_parallel = self.unique_name.split(":")[0] == "tp"
        if self.world_size < 2 or not (is_tensor_parallel or self.use_custom_allreduce):
            return
        if _plugin.has_veto(self.cpu_group, self.device, is_testing()):
            for communicator in filter(None, (self.ca_comm, self.qr_comm)):
                communicator.disabled = True
            if is_tensor_parallel:
                _turn_fusion_off()

    return set_up_and_veto


def _turn_fusion_off() -> None:
    vars(module("sglang.srt.layers.flashinfer_comm_fusion"))[_FUSION_IS_UNAVAILABLE] = True
    # Its "cutedsl" form ignores that flag. Only newer releases have the form, and this context.
    context = module("sglang.srt.runtime_context").get_context()
    is_published = getattr(context, "is_config_namespace_published", None)
    if is_published and is_published("exec"):
        context.override("torch_peer", flashinfer_allreduce_fusion_backend=None)
