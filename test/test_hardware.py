"""On whatever real GPUs are present: pytest -m hardware"""

import itertools
import time

import pytest
import torch
from support import cli

import torch_peer
from torch_peer._helper.process import environment_with
from torch_peer._topology.describe import describe_in_helper
from torch_peer._verify.probe import Probe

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
    assert describe_in_helper(["cuda"]) == torch_peer.topology()


def test_the_kernel_and_ipc_work_between_two_processes_on_one_gpu(nvidia):
    uuid = torch_peer.topology().devices[0].uuid
    probe = Probe("cuda", [uuid[4:]] * 2, environment_with(CUDA_VISIBLE_DEVICES=uuid), 10.0)
    probe.run([(0, 1)], time.monotonic() + 60)
    verdict = probe.verdicts[0, 1]
    assert (verdict.status, verdict.reason, verdict.checks[-1]) == (
        "verified",
        None,
        "kernel_write",
    )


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
    kernel = torch_peer._C.load_kernel("cuda", a)
    torch_peer._C.kernel_copy("cuda", a, kernel, target.data_ptr(), source.data_ptr(), 4096)
    assert target.cpu().equal(values)
