"""torchrun's worker: a framework's start-up and its choice of all-reduce, with nothing of ours."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def vllm_check():
    from vllm import envs
    from vllm.distributed.device_communicators import base_device_communicator as base
    from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce
    from vllm.plugins import load_general_plugins

    load_general_plugins()

    def check(group, device):
        base.DeviceCommunicatorBase(group, device, unique_name="tp:0")
        keeps_it = not CustomAllreduce(group, device).disabled
        if group is dist.group.WORLD:
            others = envs.VLLM_ALLREDUCE_USE_SYMM_MEM, envs.VLLM_ALLREDUCE_USE_FLASHINFER
            assert others == (keeps_it, keeps_it)
        return keeps_it

    return check


def sglang_check():
    from sglang.srt.distributed.device_communicators import custom_all_reduce as user
    from sglang.srt.plugins import load_plugins
    from sglang.srt.utils.process_group import monkey_patch_p2p_access_check

    load_plugins()
    monkey_patch_p2p_access_check()  # as its server does, unless given --enable-p2p-check
    # That module imported the helper by name, before the plug-ins were loaded.
    return lambda *where: bool(user.can_use_custom_all_reduce_with_nvlink(*where, [2, 4], "test"))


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
