"""The stand-ins, called directly, against what the vendors document."""

import ctypes
import os
import time
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import pynvml
import pytest
import torch
from support import Fork, events, eventually, forked, healthy, one_way, run, shipped, simulate, uuid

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
    _C.upload("nvidia", 1, far, (b"a peer", 2, 4))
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


def test_a_lost_gpu_fails_every_look_up_by_uuid_and_only_its_own_by_address():
    document = simulate(healthy(2, traits={1: "lost"}))
    pynvml.nvmlInit()
    good, lost = document["devices"]
    assert pynvml.nvmlDeviceGetHandleByPciBusId(good["pci_address"])
    for look_up, name in [("PciBusId", lost["pci_address"]), ("UUID", good["uuid"])]:
        with pytest.raises(pynvml.NVMLError_GpuIsLost):
            getattr(pynvml, f"nvmlDeviceGetHandleBy{look_up}")(name)


def test_enabling_a_peer_waits_for_another_processs_start():
    simulate(healthy(3, context_ms=700, trace=True))
    go, ready = os.pipe()
    other = Fork(lambda: (os.read(go, 1), _C.hold_context("nvidia", 2))[1])
    for device in (0, 1):
        _C.hold_context("nvidia", device)
    os.write(ready, b"x")
    eventually(lambda: (2,) in events("cuDevicePrimaryCtxRetain"))
    time.sleep(0.2)
    _C.enable_peer("nvidia", 0, 1)
    eventually(lambda: (2,) in events("context_created"), seconds=0.2)
    other.result()


def test_under_mps_one_clients_fault_reaches_the_others_and_exclusive_mode_binds_none():
    document = healthy(2)
    document["devices"][0]["traits"] = ["mps", "exclusive"]
    simulate(document)
    go, ready = os.pipe()

    def faulting_client():
        os.read(go, 1)
        _C.hold_context("nvidia", 0)
        with pytest.raises(torch_peer.PeerError, match="ILLEGAL_ADDRESS"):
            _C.kernel_copy("nvidia", 0, _C.load_kernel("nvidia", 0), 8, 8, 4)

    other = Fork(faulting_client)
    _C.hold_context("nvidia", 0)
    assert _C.allocate("nvidia", 0, 4)
    os.write(ready, b"x")
    other.result()
    with pytest.raises(torch_peer.PeerError, match="807"):
        _C.allocate("nvidia", 0, 4)


@pytest.mark.parametrize(("domain", "code"), [(0, 0), (1, 800)])
def test_a_fabric_handle_is_imported_only_within_its_imex_domain(domain, code):
    def export():
        simulate("gb200")
        cu, handle, shared = driver(), c_uint64(), ctypes.create_string_buffer(64)
        properties = (c_int * 8)(1, 8, 1, 0)
        assert cu.cuMemCreate(byref(handle), c_size_t(2 << 20), properties, c_uint64()) == 0
        assert cu.cuMemExportToShareableHandle(shared, handle, 8, c_uint64()) == 0
        return shared.raw

    shared = forked(export)
    simulate(shipped("gb200", imex_domain=domain))
    assert driver().cuMemImportFromShareableHandle(byref(c_uint64()), shared, 8) == code


def test_other_programs_see_the_simulated_sysfs():
    simulate("iommu-corrupt")
    assert run("cat", "/sys/bus/pci/devices/0000:21:00.0/iommu_group/type").stdout == "DMA-FQ\n"


def enable(cu, contexts, device, peer):
    cu.cuCtxSetCurrent(contexts[device])
    return cu.cuCtxEnablePeerAccess(contexts[peer], 0)


def test_a_connection_counts_against_the_peer_limit_of_both_its_gpus():
    simulate("pcie-10gpu")
    go, ready = os.pipe()

    def newcomer():
        os.read(go, 1)
        cu = driver()
        contexts = [context(cu, device) for device in range(10)]
        return [enable(cu, contexts, *pair) for pair in [(9, 0), (0, 9), (0, 1), (9, 1)]]

    other = Fork(newcomer)
    cu = driver()
    contexts = [context(cu, device) for device in range(10)]
    assert [enable(cu, contexts, device, 0) for device in range(1, 10)] == [0] * 8 + [711]
    assert enable(cu, contexts, 0, 9) == 711
    os.write(ready, b"x")
    assert other.result() == [711, 711, 0, 0]
