"""torchrun's worker: a framework's start-up and its choice of all-reduce, with nothing of ours.

Each rank writes whether it keeps the custom all-reduce, in the world and in its half of it. Every
other path over peer memory must have made the same choice. The frameworks' own code makes each
choice; only the kernels and libraries that the simulator cannot run are stood in for.
"""

import importlib
import inspect
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import host_kernels
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

#: The frameworks then skip their own peer check, as they do under a ROCm build.
AS_ON_ROCM = bool(os.environ.get("AS_ON_ROCM"))


class AsksNoHelper:
    """Stands for an all-reduce that trusts the driver, such as AITER's on ROCm."""

    def __init__(self, *arguments, **keywords):
        self.disabled = False


def assert_all_are(expected, paths):
    assert paths == dict.fromkeys(paths, expected)


def is_allowed(call, *arguments):
    try:
        call(*arguments)
    except RuntimeError as error:
        if "refuses symmetric memory" not in str(error):
            raise
        return False
    return True


def symmetric_memory_paths(group, device):
    """What models call by themselves."""
    tensor = torch.empty(8, device=device)
    return {
        "rendezvous": is_allowed(symm_mem.rendezvous, tensor, group),
        "rendezvous by name": is_allowed(symm_mem.rendezvous, tensor, group.group_name),
        "allocation": is_allowed(allocate_for, group),
    }


def allocate_for(group):
    """Some name the group as they allocate, and not at the rendezvous."""
    allocate = symm_mem._SymmetricMemory.empty_strided_p2p
    try:
        allocate([8], [1], torch.uint8, torch.device("cpu"), group.group_name)
    except RuntimeError as error:
        # The simulator has no such memory, so a call that gets through is left for torch to refuse.
        if "does not support device type cpu" not in str(error):
            raise


class Vllm:
    def __init__(self):
        from vllm import config
        from vllm.distributed.device_communicators import flashinfer_all_reduce
        from vllm.platforms import current_platform
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        # These attention kernels would import most of the server, and all that it needs.
        sys.modules["vllm.v1.attention.ops.rocm_aiter_mla_sparse"] = mock.Mock(__file__=None)
        importlib.import_module("vllm._aiter_ops")  # while it is not yet told that this is ROCm
        if AS_ON_ROCM:
            type(current_platform).is_rocm = lambda _: True
        self.passes = SimpleNamespace(fuse_allreduce_rms=True)
        config.vllm._current_vllm_config = SimpleNamespace(
            compilation_config=SimpleNamespace(pass_config=self.passes),
            parallel_config=SimpleNamespace(all2all_backend=None),
            use_cumem_cudagraph_pool=False,
        )
        self.create_workspace = flashinfer_all_reduce._create_workspace
        self.all_reduces = []  # another rank may still be opening their buffers

    def keeps_custom_all_reduce(self, group, device):
        from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce

        self.all_reduces.append(CustomAllreduce(group, device))
        return not self.all_reduces[-1].disabled

    def other_paths(self, group, device):
        from vllm.distributed.device_communicators import base_device_communicator as base

        paths = {"AITER": self.data_parallel_group_uses_aiter(group, device)}
        paths |= self.context_parallel_paths(group)
        paths |= symmetric_memory_paths(group, device)
        if group is dist.group.WORLD:
            # The ranks of a tensor-parallel group would differ if another group decided these.
            assert_all_are(True, self.switches())
            minimax = self.minimax_with_its_kernel()
            base.DeviceCommunicatorBase(group, device, unique_name="tp:0")
            paths |= self.switches()
            paths["MiniMax"] = self.minimax_fuses(minimax, group)
            paths["Inkling"] = self.inkling_fuses()
            paths["pipeline transport, expert balancer"] = self.is_fully_connected()
        return paths

    def switches(self):
        from vllm import envs
        from vllm.distributed import parallel_state
        from vllm.distributed.device_communicators import flashinfer_all_reduce as flashinfer

        return {
            "symmetric all-reduce": envs.VLLM_ALLREDUCE_USE_SYMM_MEM,
            "FlashInfer": envs.VLLM_ALLREDUCE_USE_FLASHINFER,
            "custom all-reduces": parallel_state._ENABLE_CUSTOM_ALL_REDUCE,
            "compiler's fusion": self.passes.fuse_allreduce_rms,
            "models' fusion": flashinfer._create_workspace is self.create_workspace,
        }

    def is_fully_connected(self):
        from vllm.platforms import current_platform

        return current_platform.is_fully_connected([0, 1, 2, 3])

    def data_parallel_group_uses_aiter(self, group, device):
        from vllm._aiter_ops import rocm_aiter_ops
        from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
        from vllm.platforms import current_platform

        aiter = SimpleNamespace(CustomAllreduce=AsksNoHelper)
        sys.modules["aiter.dist.device_communicators.custom_all_reduce"] = aiter
        os.environ["VLLM_DISABLE_PYNCCL"] = "1"
        with (
            mock.patch.object(rocm_aiter_ops, "is_custom_all_reduce_enabled", return_value=True),
            mock.patch.object(type(current_platform), "is_rocm", return_value=True),
        ):
            return CudaCommunicator(group, device, unique_name="dp:0").use_aiter_ag_rs

    def context_parallel_paths(self, group):
        from vllm.v1.attention.ops import cp_common

        coordinator = SimpleNamespace(cpu_group=group)
        paths = {
            "direct CP": cp_common.direct_cp_enabled(coordinator, torch.bfloat16, None),
            "direct CP, asked for": cp_common.direct_cp_enabled(coordinator, torch.bfloat16, True),
        }
        if hasattr(cp_common, "get_symmetric_memory_topology"):
            topology = cp_common.get_symmetric_memory_topology(group)
            paths["topology"] = topology.name != "UNSUPPORTED"
        return paths

    def minimax_with_its_kernel(self):
        from vllm.model_executor.layers.minimax_rms_norm import lamport_workspace, rms_norm_tp

        rms_norm_tp._MINIMAX_FUSED_AR_RMS_QK = object()
        lamport_workspace.get_allreduce_workspace = lambda **keywords: object()
        rms_norm_tp.CustomOp.__init__ = torch.nn.Module.__init__  # it wants a whole configuration
        return rms_norm_tp

    def minimax_fuses(self, minimax, group):
        from vllm.distributed import parallel_state

        parallel_state._TP = SimpleNamespace(
            cpu_group=group, world_size=group.size(), rank_in_group=group.rank()
        )
        return minimax.MiniMaxText01RMSNormTP(hidden_size=64).workspace is not None

    def inkling_fuses(self):
        from vllm.models.inkling.nvidia.ops import lamport

        lamport.LamportRSConv = mock.Mock(return_value=mock.Mock(hidden_size=64, window_size=4))
        lamport.initialize_lamport_rs_conv(64, 4, max_num_batched_tokens=8)
        return lamport.get_lamport_rs_conv(64, 4) is not None


class Sglang:
    def __init__(self):
        from sglang.srt import utils
        from sglang.srt.distributed.device_communicators import (
            custom_all_reduce,
            pymscclpp,
            torch_symm_mem,
        )
        from sglang.srt.layers import flashinfer_comm_fusion
        from sglang.srt.plugins import load_plugins

        load_plugins()
        # As its server does, unless given --enable-p2p-check.
        getattr(utils, "process_group", utils).monkey_patch_p2p_access_check()
        host_kernels.install()
        # As where these libraries are installed.
        flashinfer_comm_fusion._flashinfer_allreduce_unavailable = False
        custom_all_reduce.dispatch_custom_allreduce = lambda *arguments, **keywords: AsksNoHelper
        pymscclpp.PyMscclppCommunicator = AsksNoHelper
        torch_symm_mem.TorchSymmMemCommunicator = AsksNoHelper
        os.environ["SGLANG_ENABLE_PCIE_IPC_ALLREDUCE"] = "1"

    def keeps_custom_all_reduce(self, group, device):
        # That module imported the helper by name, before the plug-ins were loaded.
        from sglang.srt.distributed.device_communicators import custom_all_reduce

        ask = custom_all_reduce.can_use_custom_all_reduce_with_nvlink
        return bool(ask(group, device, [2, 4], "test"))

    def other_paths(self, group, device):
        from sglang.srt.distributed.device_communicators import custom_all_reduce_utils as helpers
        from sglang.srt.layers import flashinfer_comm_fusion as fusion

        if group is not dist.group.WORLD:
            halves = self.coordinator("moe_ep", [[0, 1], [2, 3]])
            return symmetric_memory_paths(halves.device_group, device)
        options = "custom_allreduce", "mscclpp", "pymscclpp", "torch_symm_mem_all_reduce"
        coordinator = self.coordinator("tp", [[0, 1, 2, 3]], uses=options)
        paths = {
            "AITER": not coordinator.ca_comm.disabled,
            "MSCCL++": coordinator.pymscclpp_comm is not None,
            "symmetric all-reduce": coordinator.torch_symm_mem_comm is not None,
            "fusion": not fusion.is_flashinfer_allreduce_unavailable(),
            "is_full_nvlink": helpers.is_full_nvlink([0, 1, 2, 3], 4),
            "logits": self.gathers_logits_over_peer_memory(coordinator, device),
        }
        paths |= symmetric_memory_paths(coordinator.cpu_group, device)
        if hasattr(helpers, "in_one_nvlink_domain"):  # these came after SGLang 0.5.15
            paths["NVLink domain"] = helpers.in_one_nvlink_domain(group, device)
            paths["PCIe"] = coordinator.pcie_ipc_comm is not None
        return paths

    def coordinator(self, name, group_ranks, uses=()):
        from sglang.srt.distributed.parallel_state import GroupCoordinator

        options = {}
        for parameter in inspect.signature(GroupCoordinator).parameters:
            if parameter.startswith("use_"):
                options[parameter] = parameter.removeprefix("use_") in uses
        return GroupCoordinator(group_ranks, dist.get_rank(), "gloo", group_name=name, **options)

    def gathers_logits_over_peer_memory(self, coordinator, device):
        from sglang.srt import distributed
        from sglang.srt.distributed.device_communicators import triton_symm_mem_ag as gather

        distributed.get_tp_group = distributed.parallel_state.get_tp_group = lambda: coordinator

        def rendezvous(tensor, group):
            """Torch's, with the multicast mapping that the simulator's plain memory lacks."""
            symm_mem.rendezvous(tensor, group)
            return SimpleNamespace(rank=group.rank(), multicast_ptr=1)

        # Its constructor wants a server's whole configuration, unless it is not enabled.
        gatherer = gather.MultimemAllGatherer(max_tokens=4, enabled=False)
        logits = torch.empty(4, 8, dtype=torch.bfloat16, device=device)
        gather.symm_mem = mock.Mock(wraps=symm_mem, empty=torch.empty, rendezvous=rendezvous)
        return gatherer._build(logits) is not None


def main(name, folder):
    framework = {"vllm": Vllm, "sglang": Sglang}[name]()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    half, _ = dist.new_subgroups(2)
    kept = []
    for group in (dist.group.WORLD, half):
        keeps_it = framework.keeps_custom_all_reduce(group, device)
        if os.environ["TORCH_PEER_PATCH"]:
            assert_all_are(keeps_it, framework.other_paths(group, device))
        kept.append(keeps_it)
    Path(folder, f"{rank}.json").write_text(json.dumps(kept))
    dist.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
