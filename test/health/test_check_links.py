from node_checks import found, healthy
from toolkit import (
    between,
    case,
    shipped,
    simulate,
    simulated,
)

pytestmark = simulated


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
