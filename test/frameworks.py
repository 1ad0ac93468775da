"""torchrun's worker: a framework's start-up and its choice of all-reduce, with nothing of ours."""

import inspect
import json
import os
import sys
import types
from pathlib import Path

import host_kernels
import torch
import torch.distributed as dist

#: The frameworks then skip their own peer check, as they do under a ROCm build.
AS_ON_ROCM = bool(os.environ.get("AS_ON_ROCM"))


def vllm_check():
    from vllm import config, envs
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators import base_device_communicator as base
    from vllm.distributed.device_communicators import flashinfer_all_reduce as flashinfer
    from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    if AS_ON_ROCM:
        type(current_platform).is_rocm = lambda _: True
    passes = types.SimpleNamespace(fuse_allreduce_rms=True)
    config.vllm._current_vllm_config = types.SimpleNamespace(
        compilation_config=types.SimpleNamespace(pass_config=passes),
        parallel_config=types.SimpleNamespace(all2all_backend=None),
    )
    made = []  # another rank may still be opening their buffers
    create_workspace = flashinfer._create_workspace

    def check(group, device):
        base.DeviceCommunicatorBase(group, device, unique_name="tp:0")
        made.append(CustomAllreduce(group, device))
        keeps_it = not made[-1].disabled
        if group is dist.group.WORLD and os.environ["TORCH_PEER_PATCH"]:
            others = {
                envs.VLLM_ALLREDUCE_USE_SYMM_MEM,
                envs.VLLM_ALLREDUCE_USE_FLASHINFER,
                parallel_state._ENABLE_CUSTOM_ALL_REDUCE,
                passes.fuse_allreduce_rms,
                flashinfer._create_workspace is create_workspace,
                # All that its pipeline transport and its expert balancer ask.
                current_platform.is_fully_connected([0, 1, 2, 3]),
            }
            assert others == {keeps_it}
        return keeps_it

    return check


def sglang_check():
    from sglang.srt import utils
    from sglang.srt.distributed import parallel_state
    from sglang.srt.distributed.device_communicators import custom_all_reduce as user
    from sglang.srt.distributed.device_communicators import custom_all_reduce_utils as helpers
    from sglang.srt.layers import flashinfer_comm_fusion as fusion
    from sglang.srt.plugins import load_plugins

    load_plugins()
    # As its server does, unless given --enable-p2p-check.
    getattr(utils, "process_group", utils).monkey_patch_p2p_access_check()
    host_kernels.install()
    fusion._flashinfer_allreduce_unavailable = False  # as where FlashInfer is installed

    class AsksNoHelper:
        """As AITER's all-reduce, which is the default on ROCm."""

        def __init__(self, group, device):
            self.disabled = False

    user.dispatch_custom_allreduce = lambda group, device: AsksNoHelper

    def coordinator(ranks):
        names = inspect.signature(parallel_state.GroupCoordinator).parameters
        options = {
            name: name == "use_custom_allreduce" for name in names if name.startswith("use_")
        }
        return parallel_state.GroupCoordinator(
            [ranks], dist.get_rank(), "gloo", group_name="tp", **options
        )

    def check(group, device):
        # That module imported the helper by name, before the plug-ins were loaded.
        keeps_it = bool(user.can_use_custom_all_reduce_with_nvlink(group, device, [2, 4], "test"))
        if group is dist.group.WORLD:
            others = {
                not coordinator([0, 1, 2, 3]).ca_comm.disabled,
                not fusion.is_flashinfer_allreduce_unavailable(),
                helpers.is_full_nvlink([0, 1, 2, 3], 4),
            }
            if hasattr(helpers, "in_one_nvlink_domain"):
                others.add(helpers.in_one_nvlink_domain(group, device))
            assert others == {keeps_it}
        return keeps_it

    return check


def main(framework, folder):
    keeps_custom_all_reduce = globals()[f"{framework}_check"]()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    half, _ = dist.new_subgroups(2)
    kept = [keeps_custom_all_reduce(group, device) for group in (dist.group.WORLD, half)]
    Path(folder, f"{rank}.json").write_text(json.dumps(kept))
    dist.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
