"""What TORCH_PEER_PATCH does to vLLM."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

from torch_peer.compat import _plugin, _shared, vllm
from torch_peer.compat._plugin import module, recognised

_COMMUNICATORS = "vllm.distributed.device_communicators"
#: vLLM tries these all-reduces beside its custom one, and within a host they ask no helper.
_OTHER_ALL_REDUCES = (
    "VLLM_ALLREDUCE_USE_FLASHINFER",
    "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC",
    "VLLM_ALLREDUCE_USE_SYMM_MEM",
)


def install(verify: bool) -> None:
    """It raises, and changes nothing, unless it knows every helper."""
    platform = module("vllm.platforms").current_platform
    if not platform.is_cuda_alike():
        return
    settings = module("vllm.envs")
    utils = module(f"{_COMMUNICATORS}.all_reduce_utils")
    all_reduce = module(f"{_COMMUNICATORS}.custom_all_reduce")
    assigned = recognised(module("vllm.platforms.interface"), "get_assigned_physical_gpu_ids")

    def devices(local_ids: Sequence[int]) -> Sequence[int]:
        return vllm._devices_among(assigned(), local_ids)

    def is_testing() -> bool:
        # vLLM skips its test by default, and one that the user has turned on stays on.
        asked = verify and not _shared.is_skipped("VLLM_SKIP_P2P_CHECK")
        return asked or not settings.VLLM_SKIP_P2P_CHECK

    def _can_p2p(rank: int, world_size: int) -> bool:
        return _plugin.can_p2p(rank, world_size, is_testing(), devices)

    def gpu_p2p_access_check(src: int, tgt: int) -> bool:
        return _shared.verified_both_ways(src, tgt, devices)

    def has_cross_node_nvlink(group: Any) -> bool:
        if not (platform.is_cuda() and _shared.has_peers(group)):
            return False
        peers = _plugin.agree(group, None, is_testing())
        return peers is not None and peers.all_peers and _shared.on_one_fabric(peers)

    def is_fully_connected(physical_device_ids: list[int]) -> bool:
        return _plugin.on_fast_links(physical_device_ids, is_testing())

    replacements: dict[Any, Any] = {
        recognised(all_reduce, "_can_p2p", "rank", "world_size"): _can_p2p,
        recognised(utils, "gpu_p2p_access_check", "src", "tgt"): gpu_p2p_access_check,
        recognised(utils, "can_actually_p2p", "batch_src", "batch_tgt"): vllm.can_actually_p2p,
    }
    if importlib.util.find_spec(f"{_COMMUNICATORS}.nvlink_fabric"):  # from vLLM 0.35
        fabric = module(f"{_COMMUNICATORS}.nvlink_fabric")
        replacements[recognised(fabric, "has_cross_node_nvlink", "group")] = has_cross_node_nvlink
    recognised(module("vllm.distributed.parallel_state"), "set_custom_all_reduce", "enable")
    recognised(type(platform), "is_fully_connected", "physical_device_ids")
    communicator = recognised(all_reduce, "CustomAllreduce", "group", "device", may_have_more=True)
    # Its subclass reads those settings right after this has run, but is far slower to import.
    owner = module(f"{_COMMUNICATORS}.base_device_communicator")
    parameters = "cpu_group", "device", "device_group", "unique_name"
    base = recognised(owner, "DeviceCommunicatorBase", *parameters, may_have_more=True)

    _plugin.replace_everywhere(replacements)
    type(platform).is_fully_connected = staticmethod(is_fully_connected)
    communicator.__init__ = _disabled_by_a_veto(communicator.__init__, is_testing)
    base.__init__ = _vetoing_other_all_reduces(base.__init__, is_testing)
    _plugin.note_patched("vllm")


def _disabled_by_a_veto(set_up: Any, is_testing: Callable[[], bool]) -> Any:
    """On ROCm and across hosts, the custom all-reduce does not ask `_can_p2p`."""
    set_up = _plugin.noting_group(set_up)

    @functools.wraps(set_up)
    def set_up_and_veto(self: Any, *arguments: Any, **keywords: Any) -> None:
        set_up(self, *arguments, **keywords)
        if not self.disabled and _plugin.has_veto(self.group, self.device, is_testing()):
            self.disabled = True

    return set_up_and_veto


def _vetoing_other_all_reduces(set_up: Any, is_testing: Callable[[], bool]) -> Any:
    @functools.wraps(set_up)
    def set_up_and_veto(self: Any, *arguments: Any, **keywords: Any) -> None:
        set_up(self, *arguments, **keywords)
        is_tensor_parallel = self.unique_name.split(":")[0] == "tp" and self.world_size > 1
        if is_tensor_parallel and _plugin.has_veto(self.cpu_group, self.device, is_testing()):
            _leave_all_reduces_to_nccl()

    return set_up_and_veto


def _leave_all_reduces_to_nccl() -> None:
    vars(module("vllm.envs")).update(dict.fromkeys(_OTHER_ALL_REDUCES, False))
    # On ROCm, this is also the switch of AITER's all-reduce and of the quick one.
    module("vllm.distributed.parallel_state").set_custom_all_reduce(False)
    # The fusion with RMSNorm heeds none of those. Compiled code is cached by this setting.
    if config := module("vllm.config").get_current_vllm_config_or_none():
        config.compilation_config.pass_config.fuse_allreduce_rms = False
    # Models that fuse by themselves fall back when FlashInfer gives them no workspace.
    flashinfer = module(f"{_COMMUNICATORS}.flashinfer_all_reduce")
    vars(flashinfer)["_create_workspace"] = lambda *arguments, **keywords: None
