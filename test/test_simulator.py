"""The stand-ins, called directly, against what the vendors document."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import pynvml
import pytest
import torch
from support import forked, healthy, one_way, simulate, uuid

import torch_peer
from _torch_peer import _C

pytestmark = pytest.mark.simulated


def driver():
    cu = ctypes.CDLL("libcuda.so.1")
    assert cu.cuInit(0) == 0
    return cu


def context(cu, device):
    handle = c_void_p()
    assert cu.cuDevicePrimaryCtxRetain(byref(handle), device) == 0
    return handle


def test_the_driver_demands_cuinit_and_fails_after_fork():
    simulate(one_way())
    cu, count = ctypes.CDLL("libcuda.so.1"), c_int()
    assert cu.cuDeviceGetCount(byref(count)) == 3
    assert (cu.cuInit(0), cu.cuDeviceGetCount(byref(count)), count.value) == (0, 0, 3)
    assert forked(lambda: (cu.cuInit(0), cu.cuDeviceGetCount(byref(count)))) == (3, 3)


def test_error_codes_of_queries_and_enables():
    simulate(one_way())
    cu, value = driver(), c_int()
    assert cu.cuDeviceCanAccessPeer(byref(value), 0, 3) == 101
    assert cu.cuDeviceGetP2PAttribute(byref(value), 3, 1, 1) == 101
    assert cu.cuDeviceGetP2PAttribute(byref(value), 9, 0, 1) == 1
    contexts = [context(cu, device) for device in range(3)]
    assert cu.cuCtxEnablePeerAccess(contexts[1], 0) == 201
    assert cu.cuMemAlloc_v2(byref(c_uint64()), c_size_t(8)) == 201
    cu.cuCtxSetCurrent(contexts[0])
    attempts = [(0, 0), (2, 0), (1, 1), (1, 0), (1, 0)]
    codes = [cu.cuCtxEnablePeerAccess(contexts[peer], flags) for peer, flags in attempts]
    assert codes == [201, 217, 1, 0, 704]
    assert [cu.cuCtxDisablePeerAccess(contexts[1]) for _ in range(2)] == [0, 705]


def test_a_copy_is_staged_without_access_but_a_kernel_faults_for_good():
    simulate(healthy(2))
    for device in (0, 1):
        _C.hold_context("nvidia", device)
    near, far = (_C.allocate("nvidia", device, 4) for device in (0, 1))
    _C.upload("nvidia", 1, far, b"peer")
    _C.copy("nvidia", 0, near, far, 4)
    assert _C.download("nvidia", 0, near, 4) == b"peer"
    with pytest.raises(torch_peer.PeerError, match="ILLEGAL_ADDRESS"):
        _C.kernel_copy("nvidia", 0, _C.load_kernel("nvidia", 0), near, far, 4)
    with pytest.raises(torch_peer.PeerError, match="ILLEGAL_ADDRESS"):
        _C.download("nvidia", 0, near, 4)


def test_nvml_ignores_the_mask_has_its_own_order_and_forgets_a_fork():
    simulate(one_way(), CUDA_VISIBLE_DEVICES="0")
    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    assert list(map(pynvml.nvmlDeviceGetUUID, handles)) == [f"GPU-{uuid(n)}" for n in (2, 1, 0)]
    count = ctypes.CDLL("libnvidia-ml.so.1").nvmlDeviceGetCount_v2
    assert forked(count, byref(c_int())) == pynvml.NVML_ERROR_UNINITIALIZED


def test_device_order():
    simulate(one_way(), CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES="0,1,7,2")
    assert [device.uuid[4:] for device in torch_peer.topology().devices] == [uuid(2), uuid(1)]


def test_torchs_own_kernels_are_refused_and_not_faked(cuda_torch):
    simulate(healthy(2))
    assert torch.cuda.get_device_name(1) == "Test GPU 1"
    with pytest.raises(RuntimeError, match="the simulator runs none of torch's kernels"):
        torch.ones(4, device="cuda")


def test_events_need_a_simulation():
    with pytest.raises(torch_peer.PeerError, match="not a simulation"):
        torch_peer.sim.events()
