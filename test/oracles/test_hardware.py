"""On whatever real GPUs are present: pytest -m hardware"""

import itertools
import os
import sys

import pytest
import torch
from toolkit import cli, run

import torch_peer
from _torch_peer import _C
from _torch_peer.describe.in_helper import topology_in_helper
from _torch_peer.drivers import vendors

pytestmark = pytest.mark.hardware


@pytest.fixture
def gpus():
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type not in ("cuda", "xpu"):
        pytest.skip("needs a GPU, and a build of torch for it")
    return getattr(torch, accelerator.type)


@pytest.fixture
def nvidia(gpus):
    if not torch.version.cuda:
        pytest.skip("needs an NVIDIA GPU")


def test_every_pair_equals_torch(gpus):
    for a, b in itertools.product(range(gpus.device_count()), repeat=2):
        assert torch_peer.can_device_access_peer(a, b) == gpus.can_device_access_peer(a, b)


def test_selfcheck_finds_no_difference(gpus):
    assert cli("selfcheck").endswith(" 0 different\n")


def test_a_helper_sees_the_same_machine(nvidia):
    assert topology_in_helper(vendors.of_type("cuda")) == torch_peer.topology()


def test_the_kernel_and_ipc_work_between_two_processes_on_one_gpu(nvidia):
    one_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": torch_peer.topology().devices[0].uuid}
    report = run(sys.executable, "-m", "torch_peer", "selfcheck", env=one_gpu).stdout
    checks = "ipc_open, copy_read, copy_write, kernel_read, kernel_write, large_copy"
    assert f"transfers, within device 0: verified: {checks}" in report


def test_claimed_pairs_carry_data_and_can_be_enabled(nvidia):
    result = torch_peer.verify_peer_access(timeout=120, refresh=True)
    claimed = [pair for pair in result if torch.cuda.can_device_access_peer(*pair)]
    if not claimed:
        pytest.skip("needs two GPUs with peer access")
    assert [result[pair] for pair in claimed if result[pair].status != "verified"] == []
    a, b = claimed[0]
    torch_peer.enable_peer_access(a, b)
    values = torch.arange(1024, dtype=torch.int32)
    source, target = values.to(b), torch.empty_like(values, device=a)
    torch.cuda.synchronize(b)
    kernel = _C.load_kernel("nvidia", a)
    _C.kernel_copy("nvidia", a, kernel, target.data_ptr(), source.data_ptr(), 4096)
    assert target.cpu().equal(values)


def test_measured_rates_are_plausible(gpus):
    machine = torch_peer.topology()
    result = torch_peer.measure_links(range(min(len(machine.devices), 3)))
    for pair in result:
        found = result[pair]
        link = machine.link(*pair)
        assert found.staged != link.access, (pair, found)
        assert 0 < found.latency < 1000, (pair, found)
        assert 0.1 < found.bandwidth < 1.1 * (link.bandwidth or 10_000), (pair, found)
