import json
import os
import re

import pytest
import toolkit
from toolkit import (
    ROOT,
    SHIPPED,
    VENDORS,
    between,
    case,
    changed,
    cli,
    forked,
    link,
    mig,
    mixed_models,
    on,
    scratch,
    shipped,
    simulate,
    simulated,
    with_fields,
)

from _torch_peer.health.findings import SEVERITIES

pytestmark = simulated

FAST = {"nvidia": "nvlink", "amd": "xgmi", "intel": "xelink"}
STATUSES = {0: "healthy", 1: "faulty", 3: "inconclusive"}
GEN_4 = {"pcie": {"generation": 4, "width": 16}}
NARROW_AND_IDLE = {"pcie": {"generation": 1, "max_generation": 4, "width": 1, "max_width": 16}}


def check(*arguments, status):
    report = json.loads(cli("check", "--format", "json", *arguments, status=status))
    assert report["status"] == STATUSES[status]
    for finding in report["findings"]:
        assert finding["evidence"]
        assert finding["remedy"]
    return report


def found(*arguments, status):
    """The devices of each finding, by its code."""
    report = check(*arguments, status=status)
    return {finding["code"]: finding["devices"] for finding in report["findings"]}


def healthy(count, *links, **changes):
    """Of like GPUs, since only those are compared."""
    document = toolkit.healthy(count, *links, **changes)
    return with_fields(document, {index: {"name": "Card"} for index in range(count)})


def on_switch(count, *links, **changes):
    return healthy(count, between(range(count), kind="nvswitch", count=18), *links, **changes)


@pytest.mark.parametrize("options", [(), pytest.param(("--measure",), marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", sorted(set(SHIPPED) - {"acs-hang", "iommu-corrupt", "mi300x-cpx"}))
def test_healthy_shipped_machines_pass(name, options):
    simulate(name)
    notes = {"pcie-10gpu": {"peer_limit"}, "intel-max": {"host_path_faster"} if options else set()}
    assert set(found(*options, status=0)) == notes.get(name, set())


@pytest.mark.slow
@pytest.mark.peer_machine("mi300x-cpx")
def test_sixty_four_partitions_pass():
    assert found("--timeout", "200", status=0) == {}


@pytest.mark.parametrize(
    ("document", "mask"),
    [
        (healthy(3, between((0, 1), kind="nvlink", count=12)), None),
        (healthy(5, between(range(4), kind="nvlink", count=6)), None),
        (
            healthy(
                4, between((0, 1), kind="nvlink", count=12), between((2, 3), kind="nvlink", count=8)
            ),
            None,
        ),
        (
            with_fields(
                healthy(2),
                {0: GEN_4, 1: {"pcie": {"generation": 1, "max_generation": 4, "width": 4}}},
            ),
            None,
        ),
        (
            with_fields(
                on_switch(3, between((0, 2), count=8), between((1, 2), count=8)),
                {2: {"name": "H800"}},
            ),
            None,
        ),
        (on_switch(2, traits={0: "links_asleep"}), None),
        (mixed_models(), None),
        (healthy(1), None),
        (shipped("dgx1-v100"), "0,1,2,7"),
    ],
)
def test_what_is_so_by_design_raises_no_alarm(document, mask):
    simulate(document, **({"CUDA_VISIBLE_DEVICES": mask} if mask else {}))
    assert found(status=0) == {}


@pytest.mark.parametrize(
    ("document", "status", "findings"),
    [
        (case("links-down"), 1, {"links_down": [3]}),
        (case("nvlink-no-access"), 1, {"fast_link_no_access": [0, 1]}),
        (case("one-bad-pair"), 1, {"transfer_corrupt": [2, 3]}),
        (healthy(2, link(0, 1, fault="crash")), 1, {"transfer_failed": [0, 1]}),
        (healthy(3, between((0, 1), kind="nvswitch", count=18)), 1, {"fell_back_to_pcie": [2]}),
        (on_switch(2, traits={1: "fabric_failed"}), 1, {"fabric_failed": [1]}),
        (on_switch(2, traits={1: "fabric_degraded"}), 1, {"fabric_degraded": [1]}),
        (on_switch(2, traits={1: "fabric_pending"}), 3, {"fabric_pending": [1]}),
        (shipped("gb200", traits={0: "no_imex"}), 0, {"fabric_handles": [0]}),
        (
            with_fields(healthy(2), {0: GEN_4, 1: {"pcie": {"width": 4, "max_width": 16}}}),
            1,
            {"pcie_narrow": [1]},
        ),
        (
            with_fields(healthy(1), {0: {"pcie": {"width": 8, "max_width": 16}}}),
            0,
            {"pcie_below_maximum": [0]},
        ),
        (with_fields(healthy(2), {0: GEN_4, 1: NARROW_AND_IDLE}), 0, {"pcie_below_maximum": [1]}),
        (
            with_fields(
                healthy(2), {0: {"pcie": {"generation": 1, "width": 16}}, 1: NARROW_AND_IDLE}
            ),
            1,
            {"pcie_narrow": [1]},
        ),
        (healthy(2, traits={1: "busy"}), 3, {"untested": [0, 1]}),
        (healthy(2, calls=[{"function": "nvmlInitWithFlags", "error": 9}]), 3, {"unread": [0, 1]}),
        (
            on_switch(
                2, calls=[{"function": "nvmlDeviceGetGpuFabricInfoV", "error": 999, "device": 1}]
            ),
            3,
            {"unread": [1]},
        ),
        (mig(), 0, {"isolated": [0, 1]}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) and "links" not in value else "",
)
def test_findings(document, status, findings):
    simulate(document)
    assert found(status=status) == findings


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


def test_links_that_are_down_show_between_two_gpus():
    simulate(case("links-down"), CUDA_VISIBLE_DEVICES="0,3")
    assert found(status=1) == {"links_down": [1]}


def test_a_short_intel_file_keeps_its_faults():
    devices = [{"name": "Card", "traits": ["lost"]}, {"name": "Card"}]
    simulate(
        {**healthy(2), "version": 2, "vendor": "intel", "device_type": "xpu", "devices": devices}
    )
    assert found(status=1) == {"gpu_lost": [0]}


def test_a_card_that_has_left_its_hive():
    apart = [between((3, peer), kind="pcie", count=None) for peer in (0, 1, 2, 4, 5)]
    simulate(shipped("mi300x", *apart), HIP_VISIBLE_DEVICES="0,1,2,3,4,5")
    assert found(status=1) == {"fell_back_to_pcie": [3]}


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


def known_good(document):
    """A dump of it, with other UUIDs."""

    def dump():
        simulate(document)
        return cli("--format", "json")

    text = forked(dump).replace("abcdef-", "fedcba-").replace("b6407ea6", "01234567")
    path = scratch() / "good.json"
    path.write_text(text, "utf-16")
    return str(path)


GOOD = with_fields(
    healthy(3, between((0, 1), kind="nvlink", count=4)), dict.fromkeys(range(3), GEN_4)
)


@pytest.mark.parametrize(
    ("document", "environment", "findings"),
    [
        (GOOD, {}, {}),
        (GOOD, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, {}),
        (changed(GOOD, traits={0: "hidden"}), {}, {"unexpected_gpus": []}),
        (with_fields(GOOD, {2: {"name": "Other"}}), {}, {"unexpected_gpus": [2]}),
        (changed(GOOD, between((0, 1), count=2)), {}, {"unexpected_link": [0, 1]}),
        (changed(GOOD, link(2, 0, access=False)), {}, {"unexpected_access": [0, 2]}),
        (
            with_fields(GOOD, {2: {"pcie": {"generation": 4, "width": 8}}}),
            {},
            {"unexpected_pcie": [2]},
        ),
        (
            with_fields(GOOD, {1: {"pcie": {"generation": 1, "max_generation": 4, "width": 16}}}),
            {},
            {},
        ),
    ],
)
def test_against_a_known_good_dump(document, environment, findings):
    path = known_good(GOOD)
    simulate(document, **environment)
    assert found("--expect", path, status=1 if findings else 0) == findings


def test_a_shipped_machine_can_be_expected():
    simulate("gb200")
    assert found("--expect", "gb200", status=0) == {}


def test_another_racks_fabric_will_do():
    path = known_good(shipped("gb200"))
    simulate("gb200")
    assert found("--expect", path, status=0) == {}


def test_a_gpu_outside_the_fabric_is_unexpected():
    path = known_good(shipped("gb200"))
    simulate(with_fields(shipped("gb200"), {3: {"fabric": None}}))
    assert 3 in found("--expect", path, status=1)["unexpected_fabric"]


@pytest.mark.parametrize(
    "changes",
    [{"traits": {2: "fabric_pending"}}, {"calls": [{"function": "nvmlInit*", "error": 9}]}],
)
def test_a_fabric_that_is_not_known_is_not_unexpected(changes):
    path = known_good(shipped("gb200"))
    simulate(shipped("gb200", **changes))
    assert len(found("--expect", path, status=3)) == 1


def test_a_bad_expected_file_stops_it_before_any_test():
    simulate(healthy(2))
    assert "neither a file" in cli("check", "--expect", "missing.json", status=2)
    assert "not valid JSON" in cli("check", "--expect", str(ROOT / "README.md"), status=2)
    assert "takes no options but" in cli("--verify", "check", status=2)


TREE = [
    between(range(4), pcie_path="SYS"),
    between(range(3), pcie_path="NODE"),
    between((0, 1), pcie_path="PIX"),
]


@pytest.mark.parametrize(
    ("vendor", "links", "setting", "groups"),
    [
        ("nvidia", [link(0, 3, fault="zeros")], "NCCL_P2P_LEVEL=PXB", [[0, 1, 2], [3]]),
        ("nvidia", [link(2, 1, fault="zeros")], "NCCL_P2P_LEVEL=PIX", [[0, 1, 3], [2]]),
        ("nvidia", [link(0, 1, fault="zeros")], "NCCL_P2P_DISABLE=1", [[0, 2, 3], [1]]),
        (
            "nvidia",
            [link(0, 1, fault="zeros"), between((2, 3), kind="nvlink", count=4)],
            "NCCL_P2P_LEVEL=NVL",
            [[0, 2, 3], [1]],
        ),
        (
            "amd",
            [link(0, 1, fault="zeros"), between((2, 3), kind="xgmi", count=1)],
            "NCCL_P2P_LEVEL=XGMI",
            [[0, 2, 3], [1]],
        ),
        (
            "nvidia",
            [between((2, 3), kind="nvlink", count=4, fault="zeros")],
            "NCCL_P2P_DISABLE=1",
            [[0, 1, 2], [3]],
        ),
        (
            "nvidia",
            [between((2, 3), kind="nvswitch", count=4, fault="zeros")],
            "NCCL_P2P_DISABLE=1 NCCL_NVLS_ENABLE=0",
            [[0, 1, 2], [3]],
        ),
        (
            "nvidia",
            [between((0, 2), pcie_path="SYS", fault="zeros")],
            "NCCL_P2P_LEVEL=PIX",
            [[0, 1, 3], [2]],
        ),
        ("intel", [link(0, 3, fault="zeros")], "CCL_TOPO_P2P_ACCESS=0", [[0, 1, 2], [3]]),
    ],
)
def test_remedies_that_need_no_root(vendor, links, setting, groups):
    nodes = {index: {"numa_node": index // 3} for index in range(4)}
    on(vendor, with_fields(healthy(4, *TREE, *links), nodes))
    report = check(status=1)
    if vendor != "intel":
        setting += " NCCL_WIN_ENABLE=0"
    assert report["nccl_setting"] == setting
    assert [group["devices"] for group in report["verified_groups"]] == groups
    text = cli("--verify", status=1)
    assert report["verified_groups"][0]["mask"] in text
    assert setting in text
    assert "torch-peer run -- COMMAND" in text


@pytest.mark.parametrize(
    ("variable", "ignored", "taken"),
    [
        ("NCCL_P2P_LEVEL", ["nvl", "NODE", "-1", "XGMI"], ["NVL", "9", "", "1x"]),
        ("NCCL_P2P_DISABLE", ["true", "2", "10", "0x10"], ["1", "0x1", "1x", "0", "", "01"]),
    ],
)
def test_settings_that_nccl_ignores(variable, ignored, taken):
    simulate(healthy(1))
    for value in ignored:
        os.environ[variable] = value
        assert found(status=0) == {"nccl_setting_ignored": []}, value
    for value in taken:
        os.environ[variable] = value
        assert found(status=0) == {}, value


def test_the_text_names_the_gpu_the_evidence_and_a_remedy():
    simulate(case("links-down"))
    assert " ".join(cli("check", status=1).split()).startswith(
        "SIMULATED: no real GPU was involved. FAULTY: 4 cuda devices; 12 of the 12 pairs with "
        "access are verified Driver: nvidia simulated-13000, CUDA 13.0 Findings fault links_down: "
        "devices 3 it has 12 links to the NVSwitch, and like GPUs have 18 To try: look for Xid"
    )


def test_a_stuck_description_is_inconclusive_and_in_time():
    simulate(healthy(2, calls=[{"function": "nvmlDeviceGetFieldValues", "delay_ms": 600_000}]))
    assert "unread" in found("--timeout", "4", status=3)


def test_the_manual_lists_every_code():
    page = (ROOT / "docs/checking.md").read_text()
    first_cells = re.findall(r"^\| (`[^|]*)", page, re.MULTILINE)
    listed = re.findall(r"`([^`]*)`", " ".join(first_cells))
    assert set(listed) >= set(SEVERITIES)
