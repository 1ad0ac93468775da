import ctypes

import pytest
import torch
from toolkit import events, healthy, one_way, python, shipped, simulate, simulated

from _torch_peer import _C
from torch_peer import InvalidDeviceError, PeerError, sim
from torch_peer import disable_peer_access as disable
from torch_peer import enable_peer_access as enable

pytestmark = simulated

ALLOCATORS = ["", "expandable_segments:True", "backend:cudaMallocAsync"]


def test_enabling_is_one_way_repeatable_and_undone_by_one_disable():
    simulate(healthy(3), CUDA_VISIBLE_DEVICES="2,0")
    disable(0, 1)
    assert events("context_created") == []
    for rounds in (1, 2):
        enable(0, 1), enable(0, 1)
        assert events("peer_enabled") == [(2, 0)] * rounds
        assert len(events("peer_disabled")) == rounds - 1
        disable(0, 1), disable(0, 1)
        assert events("peer_disabled") == [(2, 0)] * rounds
    assert len(events("context_created")) == len(events("context_destroyed"))


def test_the_current_device_stays():
    simulate(healthy(3))
    runtime, device = ctypes.CDLL("libtorch_peer_runtime.so"), ctypes.c_int()
    runtime.cudaSetDevice(2)
    for action in (enable, disable):
        action(1, 0)
        assert runtime.cudaGetDevice(ctypes.byref(device)) == 0
        assert device.value == 2


@pytest.mark.parametrize("allocator", ALLOCATORS)
@pytest.mark.slow
def test_kernels_reach_torch_tensors_under_each_allocator(cuda_torch, allocator):
    simulate(healthy(3))
    code = """
        import torch, torch_peer
        from _torch_peer import _C

        def kernel_reads(device, source):
            target = torch.empty(4, dtype=torch.int32, device=device)
            keep.append(target)  # freeing it after a fault would abort
            try:
                kernel = _C.load_kernel("nvidia", device)
                _C.kernel_copy("nvidia", device, kernel, target.data_ptr(), source.data_ptr(), 16)
            except torch_peer.PeerError as error:
                return error.name
            return target.tolist() == [1, 2, 3, 4]

        keep = []
        values = torch.tensor([1, 2, 3, 4], dtype=torch.int32)
        before, back = values.to(1), values.to(0)
        torch.cuda.set_device(2)
        torch_peer.enable_peer_access(0, 1)
        after = torch.empty(1 << 24, dtype=torch.int32, device=1)[-4:].copy_(values)
        print(torch.cuda.current_device(), kernel_reads(0, before), kernel_reads(0, after))
        try:
            torch_peer.disable_peer_access(0, 1)
        except torch_peer.PeerError as error:
            print(error)
        print(kernel_reads(0, before), kernel_reads(1, back), flush=True)
        import os; os._exit(0)
    """
    lines = python(code, PYTORCH_CUDA_ALLOC_CONF=allocator).splitlines()
    assert lines[0] == "2 True True"
    if allocator:
        assert "allocator cannot revoke" in lines[1]
        assert events("peer_disabled") == []
        assert lines[2] == "True CUDA_ERROR_ILLEGAL_ADDRESS"
    else:
        assert lines[1] == "CUDA_ERROR_ILLEGAL_ADDRESS CUDA_ERROR_ILLEGAL_ADDRESS"


def test_what_torch_enabled_is_not_ours_to_disable(cuda_torch):
    simulate(healthy(2))
    torch.empty(1, device=0).to(1)
    for _ in range(2):
        with pytest.raises(PeerError, match="torch or another library enabled it"):
            disable(0, 1)
        enable(0, 1)
    assert events("peer_disabled") == []


def test_what_another_library_enabled_is_not_ours_to_disable():
    simulate(healthy(2))
    runtime = ctypes.CDLL("libtorch_peer_runtime.so")
    assert runtime.cudaDeviceEnablePeerAccess(1, 0) == 0
    enable(0, 1)
    with pytest.raises(PeerError, match="another library"):
        disable(0, 1)
    assert events("peer_disabled") == []
    disable(1, 0)
    assert _C.enable_peer("nvidia", 1, 0), "finding out that it was off must leave it off"


@pytest.mark.parametrize("device_type", ["cuda", "xpu"])
@pytest.mark.parametrize("action", [enable, disable])
def test_self_and_unreachable_pairs_are_refused(device_type, action):
    simulate(one_way(device_type))
    with pytest.raises(InvalidDeviceError, match="same device"):
        action(f"{device_type}:1", 1)
    with pytest.raises(PeerError, match=f"from {device_type}:1 to {device_type}:0.*gives none"):
        action(f"{device_type}:1", 0)
    assert events("context_created") == []


@pytest.mark.peer_machine("pcie-10gpu")
def test_the_ninth_enable_names_the_limit_and_changes_nothing():
    for peer in range(1, 9):
        enable(0, peer)
    with pytest.raises(PeerError, match="CUDA_ERROR_TOO_MANY_PEERS.*limit of eight"):
        enable(0, 9)
    assert events("context_destroyed") == [(9,)]
    disable(0, 1)
    enable(0, 9)
    assert events("peer_enabled")[-1] == (0, 9)


def test_a_failed_grant_takes_the_enable_back(cuda_torch):
    simulate(healthy(2, traits={1: "full"}))
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    with pytest.raises(PeerError, match="out of memory"):
        enable(0, 1)
    assert events("peer_enabled") == events("peer_disabled") == [(0, 1)]


def test_the_grant_is_not_optimised_out_of_compiled_code(cuda_torch):
    simulate(healthy(2))
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    tensors = [torch.empty(1, device=device) for device in (0, 1)]
    disable(0, 1)
    torch.compile(lambda x: (enable(0, 1), x + 1), backend="aot_eager")(torch.zeros(1))
    assert events("access_granted") == [(0, 1)]
    assert tensors


def test_xpu_follows_sycl_and_does_nothing():
    simulate(shipped("intel-max"))
    enable("xpu:0", 1), disable("xpu:0", 1), disable("xpu:0", 1)
    assert [event.name for event in sim.events()] == ["level_zero_initialised"]


@pytest.mark.parametrize("history", [False, True])
@pytest.mark.parametrize("were_expandable", [False, True])
def test_segments_of_an_earlier_setting_are_covered(cuda_torch, history, were_expandable):
    simulate(healthy(2))
    if history:
        torch.cuda.memory._record_memory_history(stacks="python")
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{were_expandable}")
    tensor = torch.empty(1, device=1)
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    enable(0, 1)
    assert events("access_granted") == [(0, 1)] * were_expandable
    assert tensor.numel()


@pytest.mark.parametrize("how", ["a later setting", "reset counters"])
def test_memory_history_does_not_hide_expandable_segments(cuda_torch, how):
    simulate(healthy(2))
    torch.cuda.memory._record_memory_history(stacks="python")
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    if how == "a later setting":
        torch._C._accelerator_setAllocatorSettings("max_split_size_mb:128")
    else:
        tensor = torch.empty(1, device=1)
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        torch.cuda.reset_accumulated_memory_stats(tensor.device)
    enable(0, 1)
    assert events("access_granted") == [(0, 1)]


def test_enabling_names_no_frames_of_the_memory_history(cuda_torch):
    simulate(healthy(2))
    torch.cuda.memory._record_memory_history()
    tensor = torch.empty(1, device=0)
    snapshots, take = [], torch._C._cuda_memorySnapshot
    torch._C._cuda_memorySnapshot = lambda pool: snapshots.append(take(pool)) or snapshots[-1]
    enable(0, 1)
    assert snapshots == []
    assert tensor.numel()
