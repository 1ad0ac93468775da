"""A fault whose record cannot be read is unknown, and is never taken for none in silence."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from node_checks import check, found, healthy
from toolkit import change_machine, cli, forked, later, link, simulate, simulated, with_warnings

import torch_peer

pytestmark = simulated


def cache_file():
    (file,) = Path(os.environ["TORCH_PEER_CACHE_DIR"]).glob("verified-*.json")
    return file


def passive_evidence():
    output = cli("check", "--passive", "--format", "json", status=3)
    report, _ = json.JSONDecoder().raw_decode(output)  # a warning follows
    (finding,) = report["findings"]
    assert finding["code"] == "unread"
    return finding["evidence"]


@pytest.fixture
def a_known_fault():
    simulate(healthy(2, link(0, 1, fault="corrupt")))
    forked(lambda: check(status=1))


@pytest.mark.parametrize("damage", [lambda file: file.write_text("{"), Path.unlink])
def test_a_passive_check_is_inconclusive_until_the_next_test(a_known_fault, damage):
    damage(cache_file())
    with later(1):
        assert "damaged or gone" in forked(passive_evidence)
    forked(lambda: check(status=1))
    assert found("--passive", status=1) == {"transfer_corrupt": [0, 1]}


def test_the_query_warns(a_known_fault):
    cache_file().write_text("{")
    _, (warning,) = with_warnings(lambda: torch_peer.can_device_access_peer(0, 1))
    assert "a fault has been found on this host" in warning


def test_damage_to_a_file_that_held_no_fault_changes_nothing():
    simulate(healthy(2))
    forked(lambda: check(status=0))
    cache_file().write_text("{")
    assert found("--passive", status=0) == {}


def test_a_passive_check_is_inconclusive_if_the_cache_does_not_answer(a_known_fault):
    stat = os.stat

    def stuck_on_the_cache(path, **options):
        if str(path).startswith(os.environ["TORCH_PEER_CACHE_DIR"]):
            time.sleep(600)
        return stat(path, **options)

    os.stat = stuck_on_the_cache
    assert "does not answer" in passive_evidence()


def check_under(mask):
    os.environ["CUDA_VISIBLE_DEVICES"] = mask
    check(status=0)


def test_only_a_test_of_everything_ends_the_doubt(a_known_fault):
    cache_file().write_text("{")
    forked(check_under, "0")
    assert "damaged or gone" in forked(passive_evidence)
    change_machine(healthy(2))
    forked(lambda: check(status=0))
    assert found("--passive", status=0) == {}


def test_a_folder_that_cannot_be_read_is_not_taken_for_an_empty_one(a_known_fault):
    folder = Path(os.environ["TORCH_PEER_CACHE_DIR"])
    folder.rename(folder.with_name("elsewhere"))
    folder.symlink_to(folder)  # which not even root can read
    assert "cannot be read" in forked(passive_evidence)
    _, (warning,) = with_warnings(lambda: torch_peer.can_device_access_peer(0, 1))
    assert "cannot be read" in warning


def test_a_passive_check_and_select_need_no_notice(a_known_fault):
    (notices,) = Path(os.environ["TORCH_PEER_CACHE_DIR"]).glob("faults-*")
    shutil.rmtree(notices)
    assert forked(lambda: found("--passive", status=1)) == {"transfer_corrupt": [0, 1]}
    assert "without the faulty pairs" in cli("select", "2", status=1)
