import json

import pytest
from node_checks import FAST, GEN_4, check, found, healthy, on_switch
from toolkit import (
    ROOT,
    VENDORS,
    between,
    case,
    link,
    on,
    shipped,
    simulate,
    simulated,
    with_fields,
)

from _torch_peer.describe import machine_file
from _torch_peer.sim import machines

pytestmark = [simulated, pytest.mark.slow]


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize(
    ("fields", "findings"),
    [
        ({"rate": 12.5, "staged_rate": 5}, {"below_nominal": [0, 1]}),
        ({"fault": "link_errors"}, {"errors_rising": [0]}),
        ({"fault": "pcie_errors"}, {"errors_rising": [0]}),
    ],
)
def test_what_only_a_measurement_finds(vendor, fields, findings):
    on(vendor, healthy(2, between((0, 1), kind=FAST[vendor], count=1), link(0, 1, **fields)))
    assert found(status=0) == {}
    assert found("--measure", status=1) == findings


@pytest.mark.parametrize("vendor", VENDORS)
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
        ([between((0, 1), rate=18)], {"speed_unjudged"}),
        ([between((0, 1), rate=26), link(0, 1, rate=14)], {"below_like_pairs", "speed_unjudged"}),
        ([between((0, 1), rate=21.8, staged_rate=24)], {"speed_unjudged"}),
        ([between((0, 1), rate=9.9, staged_rate=22)], {"slower_than_host"}),
    ],
)
def test_speeds_over_pcie(links, codes):
    simulate(with_fields(healthy(2, *links), {0: GEN_4, 1: GEN_4}))
    report = check("--measure", status=0 if codes == {"speed_unjudged"} else 1)
    assert {finding["code"] for finding in report["findings"]} == codes
    assert "only echo" in report["description"]
    assert len(report["measurements"]) == 2
    if "slower_than_host" in codes:
        assert "9.9 GB/s, and the path through the host 21.9" in report["findings"][0]["evidence"]


def test_rates_like_those_of_a_healthy_mi250x_raise_no_alarm():
    rates = between((0, 1), rate=138), between((0, 7), rate=68.8), between((1, 7), rate=36.9)
    simulate(shipped("mi250x", *rates), HIP_VISIBLE_DEVICES="0,1,7")
    assert found("--measure", status=0) == {"speed_unjudged": [0, 1, 2]}


def test_speeds_from_small_buffers_are_not_judged():
    slow = healthy(2, between((0, 1), kind="nvlink", count=2, rate=5))
    simulate(with_fields(slow, {0: {"free_mib": 6}}))
    assert found("--measure", status=3) == {"unmeasured": [0, 1]}


def only_finding(status):
    (finding,) = check("--measure", status=status)["findings"]
    return finding


def test_a_gpu_that_is_slow_through_the_host_is_named():
    simulate(case("slow-through-host"))
    finding = only_finding(status=1)
    assert (finding["code"], finding["devices"]) == ("below_like_pairs", [0])
    assert len(finding["pairs"]) == 8
    assert "0.3 GB/s, and like pairs 22" in finding["evidence"]


@pytest.mark.parametrize("access", [False, True])
def test_a_slow_host_path_shows_when_it_is_in_most_pairs(access):
    every = between(range(3), access=access, staged_rate=20)
    simulate(healthy(3, every, between((0, 1), staged_rate=2), between((1, 2), staged_rate=3)))
    finding = only_finding(status=1)
    assert (finding["code"], finding["devices"]) == ("below_like_pairs", [1])
    assert "through the host it moves 2 to 3 GB/s" in finding["evidence"]


def test_host_paths_that_differ_by_design_are_not_compared():
    every = between(range(4), access=False, staged_rate=37)
    near = [between(pair, pcie_path="PIX", staged_rate=20) for pair in ((0, 1), (2, 3))]
    simulate(healthy(4, every, *near))
    assert found("--measure", status=0) == {}


def test_a_gpu_in_a_narrow_slot_is_not_held_to_the_others():
    slow = [between((2, peer), staged_rate=5) for peer in (0, 1)]
    document = healthy(3, between(range(3), access=False, staged_rate=20), *slow)
    simulate(
        with_fields(document, {0: GEN_4, 1: GEN_4, 2: {"pcie": {"generation": 4, "width": 4}}})
    )
    assert found("--measure", status=0) == {"speed_unjudged": [0, 1]}


def test_a_gpu_that_only_sends_slowly_is_one_finding():
    slow = [link(1, 0, rate=5), link(1, 2, rate=7)]
    simulate(on_switch(3, *slow))
    finding = only_finding(status=1)
    assert (finding["code"], finding["devices"]) == ("below_nominal", [1])
    assert finding["pairs"] == [[1, 0], [1, 2]]
    assert "5 to 7 GB/s, of a nominal 450" in finding["evidence"]


def test_slow_links_that_differ_only_in_their_figures_are_one_finding():
    simulate(on_switch(4, between((0, 1), rate=5), between((2, 3), rate=100)))
    finding = only_finding(status=1)
    assert finding["pairs"] == [[0, 1], [1, 0], [2, 3], [3, 2]]
    assert "5 to 100 GB/s" in finding["evidence"]


def test_errors_that_rise_by_different_amounts_are_one_finding():
    faults = [link(*pair, fault="link_errors") for pair in ((0, 1), (0, 2), (1, 2))]
    simulate(on_switch(3, *faults))
    finding = only_finding(status=1)
    assert (finding["code"], finding["devices"]) == ("errors_rising", [0, 1])


def test_xgmi_without_a_rate_is_judged_against_the_rest_of_an_even_mesh():
    pasted = machines.load(str(ROOT / "test/cases/xgmi-weight-zero.txt"))
    document = json.loads(machine_file.dump(pasted))
    for entry in document["links"]:
        entry["rate"] = 12 if {entry["from"], entry["to"]} == {0, 2} else 48
    simulate(document)
    finding = only_finding(status=1)
    assert (finding["code"], finding["pairs"]) == ("below_like_pairs", [[0, 2], [2, 0]])


def test_nothing_is_slow_on_a_link_that_is_unread():
    simulate(shipped("intel-max", no_libnl=True))
    assert set(found("--measure", status=3)) == {"unread"}


@pytest.mark.parametrize(
    ("nominal", "rate", "status"), [(50, 36 * 0.8, 0), (64, 48 * 0.8, 0), (64, 24, 1)]
)
def test_xgmi_at_its_usable_rate_is_well_clear_of_the_floor(nominal, rate, status):
    on("amd", healthy(2, between((0, 1), kind="xgmi", count=1, bandwidth=nominal, rate=rate)))
    assert set(found("--measure", status=status)) == ({"below_nominal"} if status else set())


def test_a_host_path_that_could_not_be_measured_is_said():
    calls = [{"function": "hipHostMalloc", "error": 999}]
    on("amd", healthy(2, between((0, 1), kind="xgmi", count=1), calls=calls))
    assert found("--measure", status=3) == {"unmeasured": [0, 1]}
