import os

import pytest
from node_checks import check, found, healthy
from toolkit import (
    VENDORS,
    between,
    cli,
    forked,
    on,
    simulated,
    with_fields,
)

pytestmark = simulated


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("access", [True, False])
def test_a_lost_gpu_is_one_fault(vendor, access):
    on(vendor, healthy(3, between(range(3), access=access), traits={1: "lost"}))
    report = check(status=1)
    assert [(f["code"], f["devices"]) for f in report["findings"]] == [("gpu_lost", [1])]
    groups = [group["devices"] for group in report["verified_groups"]]
    assert groups == ([[0, 2]] if access else [[0], [2]])
    assert report["nccl_setting"] is None


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_lost_gpu_that_the_driver_leaves_out(vendor):
    on(vendor, with_fields(healthy(3), {1: {"traits": ["lost", "hidden"]}}))
    assert "0000:c7:00.0 has fallen off" in forked(lambda: cli("check", status=1))
    os.environ.update(CUDA_VISIBLE_DEVICES="0", ZE_AFFINITY_MASK="0")
    assert found(status=0) == {"masked_gpu_lost": []}


def test_a_gpu_that_only_the_test_finds_lost_is_named_and_never_chosen():
    lost = {"function": "zeCommandListCreateImmediate", "device": 0, "error": 0x70000001}
    on("intel", healthy(2, calls=[lost]))
    assert found(status=1) == {"gpu_lost": [0]}
    assert cli("select", "1", "--verify").startswith("ZE_AFFINITY_MASK=1\n")
