"""A fault stands against the same hardware, whether devices are Intel's cards or their tiles."""

import json
import os

import pytest
from node_checks import check, found
from toolkit import ROOT, between, change_machine, cli, forked, simulate, simulated

import torch_peer

pytestmark = simulated

# Tiles 0 and 1 are card 0, and tiles 2 and 3 are card 1.
HEALTHY = json.loads((ROOT / "_torch_peer/sim/shipped/intel-max.json").read_text())


def corrupt(a, b):
    return {**HEALTHY, "links": [*HEALTHY["links"], between((a, b), fault="corrupt")]}


def as_cards(function):
    def run():
        os.environ["ZE_FLAT_DEVICE_HIERARCHY"] = "COMPOSITE"
        return function()

    return forked(run)


@pytest.mark.parametrize(
    ("tiles", "findings"),
    [((1, 2), {"transfer_corrupt": [0, 1]}), ((2, 3), {"gpu_broken": [1]})],
)
def test_a_fault_between_tiles_stands_against_their_cards(tiles, findings):
    simulate(corrupt(*tiles))
    forked(lambda: check(status=1))
    assert as_cards(lambda: found("--passive", status=1)) == findings
    assert as_cards(lambda: found(status=1)) == findings
    with pytest.warns(torch_peer.PeerWarning):
        os.environ["ZE_FLAT_DEVICE_HIERARCHY"] = "COMPOSITE"
        assert not torch_peer.can_device_access_peer("xpu:0", "xpu:1")


def losing(tile):
    lost = {"function": "zeMemAllocDevice", "device": tile, "error": 0x70000001}
    return {**HEALTHY, "simulation": {"calls": [lost]}}


def test_select_leaves_out_the_card_of_a_lost_tile():
    simulate(losing(0))
    forked(lambda: check(status=1))
    assert "ZE_AFFINITY_MASK=1\n" in as_cards(lambda: cli("select", "1"))


def test_the_fault_of_a_card_stands_against_its_tiles_until_they_pass():
    simulate(losing(0))
    as_cards(lambda: check(status=1))
    change_machine(HEALTHY)
    assert forked(lambda: found("--passive", status=1)) == {"gpu_lost": [0, 1]}
    forked(lambda: check(status=0))
    assert found("--passive", status=0) == {}


def test_a_card_is_clear_once_its_tiles_pass():
    simulate(corrupt(1, 2))
    forked(lambda: check(status=1))
    change_machine(HEALTHY)
    forked(lambda: check(status=0))
    assert as_cards(lambda: found("--passive", status=0)) == {}
