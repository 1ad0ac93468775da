import pytest
from node_checks import FAST, GEN_4, check, found, healthy, on_switch
from toolkit import (
    VENDORS,
    between,
    link,
    on,
    shipped,
    simulate,
    simulated,
    with_fields,
)

pytestmark = simulated


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize(
    ("fields", "findings"),
    [
        ({"rate": 12.5, "staged_rate": 5}, {"below_nominal": [0, 1]}),
        ({"fault": "link_errors"}, {"errors_rising": [0]}),
        ({"fault": "pcie_errors"}, {"errors_rising": [0]}),
    ],
)
@pytest.mark.slow
def test_what_only_a_measurement_finds(vendor, fields, findings):
    on(vendor, healthy(2, between((0, 1), kind=FAST[vendor], count=1), link(0, 1, **fields)))
    assert found(status=0) == {}
    assert found("--measure", status=1) == findings


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.slow
def test_wrong_bytes_in_large_copies_are_found_with_or_without_a_measurement(vendor):
    fast_link = between((0, 1), kind=FAST[vendor], count=1)
    on(vendor, healthy(2, fast_link, link(0, 1, fault="corrupt_large")))
    assert found(status=1) == {"transfer_corrupt": [0, 1]}
    assert found("--measure", status=1) == {"transfer_corrupt": [0, 1]}


@pytest.mark.parametrize("bandwidth", [450, 900])
def test_each_generation_has_its_own_error_counters(bandwidth):
    simulate(on_switch(2, between((0, 1), bandwidth=bandwidth), link(1, 0, fault="link_errors")))
    assert found("--measure", status=1) == {"errors_rising": [1]}


@pytest.mark.parametrize(
    ("links", "codes"),
    [
        ([between((0, 1), pcie_path="PIX", rate=21)], {"below_nominal"}),
        ([between((0, 1), rate=18)], set()),
        ([between((0, 1), rate=26), link(0, 1, rate=14)], {"below_like_pairs"}),
        ([between((0, 1), rate=21.8, staged_rate=24)], set()),
        ([between((0, 1), rate=9.9, staged_rate=22)], {"slower_than_host"}),
    ],
)
def test_speeds_over_pcie(links, codes):
    simulate(with_fields(healthy(2, *links), {0: GEN_4, 1: GEN_4}))
    report = check("--measure", status=1 if codes else 0)
    assert {finding["code"] for finding in report["findings"]} == codes
    assert "only echo" in report["description"]
    assert len(report["measurements"]) == 2
    if "slower_than_host" in codes:
        assert "9.9 GB/s, and the path through the host 21.9" in report["findings"][0]["evidence"]


def test_rates_like_those_of_a_healthy_mi250x_raise_no_alarm():
    rates = between((0, 1), rate=138), between((0, 7), rate=68.8), between((1, 7), rate=36.9)
    simulate(shipped("mi250x", *rates), HIP_VISIBLE_DEVICES="0,1,7")
    assert found("--measure", status=0) == {}


def test_speeds_from_small_buffers_are_not_judged():
    slow = healthy(2, between((0, 1), kind="nvlink", count=2, rate=5))
    simulate(with_fields(slow, {0: {"free_mib": 6}}))
    assert found("--measure", status=3) == {"unmeasured": [0, 1]}
