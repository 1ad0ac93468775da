"""Which vendor answers, and which of its GPUs a mask names."""

import pytest
from toolkit import cli, events, shipped, simulate, simulated

pytestmark = simulated

CUDA_FAILS = [{"function": "cuInit", "error": 999}]


def test_a_stray_cuda_library_does_not_hide_the_amd_gpus():
    simulate(shipped("radeon-pair", calls=CUDA_FAILS))
    assert "Radeon" in cli()


def test_a_driver_that_fails_on_its_own_cards_is_never_passed_over():
    simulate(shipped("gb200", calls=CUDA_FAILS, trace=True))
    assert "CUDA_ERROR_UNKNOWN" in cli(status=4)
    assert events("hipGetDeviceCount") == events("zeInit") == []


@pytest.mark.parametrize("mask", ["-1,0,3", "0,-1,3", "3,0,-2,99"])
def test_a_negative_entry_of_the_intel_mask_selects_nothing(mask):
    simulate("intel-max", ZE_AFFINITY_MASK=mask)
    assert cli("select", "2").splitlines()[0] == "ZE_AFFINITY_MASK=0,3"
