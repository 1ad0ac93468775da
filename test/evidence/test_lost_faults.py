"""A fault whose record cannot be read is unknown, and is never taken for none in silence."""

import errno
import json
import os
import shutil
import time
from pathlib import Path

import pytest
from node_checks import check, found, healthy
from toolkit import (
    change_machine,
    cli,
    forked,
    link,
    scratch,
    simulate,
    simulated,
    with_fields,
    with_warnings,
)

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
    assert "damaged or gone" in forked(passive_evidence)
    forked(lambda: check("--measure", status=1))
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


def stall_the_cache():
    stat = os.stat

    def stuck_on_the_cache(path, **options):
        if str(path).startswith(os.environ["TORCH_PEER_CACHE_DIR"]):
            time.sleep(600)
        return stat(path, **options)

    os.stat = stuck_on_the_cache


def test_a_passive_check_is_inconclusive_if_the_cache_does_not_answer(a_known_fault):
    stall_the_cache()
    assert "does not answer" in passive_evidence()


def test_select_answers_in_time_and_names_a_cache_that_does_not(a_known_fault):
    stall_the_cache()
    assert "does not answer" in cli("select", "1", "--timeout", "2")


def check_under(mask, *options, status):
    os.environ["CUDA_VISIBLE_DEVICES"] = mask
    check(*options, status=status)


def test_only_a_measurement_of_everything_ends_the_doubt(a_known_fault):
    cache_file().write_text("{")
    change_machine(healthy(2))
    forked(lambda: check_under("0", "--measure", status=0))
    assert "damaged or gone" in forked(passive_evidence)
    assert forked(lambda: found(status=3)) == {"unread": []}
    forked(lambda: check("--measure", status=0))
    assert found("--passive", status=0) == {}


def test_a_container_that_hides_a_gpu_does_not_end_the_doubt():
    simulate(healthy(3, link(1, 2, fault="corrupt")))
    forked(lambda: check(status=1))
    cache_file().write_text("{")
    change_machine(with_fields(healthy(3), {2: {"traits": ["hidden"]}}))
    forked(lambda: check("--measure", status=0))
    assert "damaged or gone" in forked(passive_evidence)


def test_a_test_just_after_the_record_has_gone_does_not_hide_that(a_known_fault):
    cache_file().unlink()
    forked(lambda: check_under("0", status=3))
    assert "damaged or gone" in forked(passive_evidence)


def test_a_link_that_leads_nowhere_is_not_taken_for_an_empty_cache(a_known_fault):
    folder = Path(os.environ["TORCH_PEER_CACHE_DIR"])
    shutil.rmtree(folder)
    folder.symlink_to(folder.with_name("not-mounted") / "cache")
    change_machine(healthy(2))
    assert "cannot be read" in forked(passive_evidence)
    assert found(status=3) == {"unread": []}


def test_where_nothing_can_be_stored_only_a_passive_check_is_inconclusive():
    simulate(healthy(2), TORCH_PEER_CACHE_DIR="/dev/null/cache")
    assert "cannot be read" in forked(passive_evidence)
    assert found(status=0) == {}


def slow_down(name, seconds):
    function = getattr(os, name)

    def slowly(path, *arguments):
        if str(path).startswith(os.environ["TORCH_PEER_CACHE_DIR"]):
            time.sleep(seconds)
        function(path, *arguments)

    setattr(os, name, slowly)


def check_on_a_slow_disk():
    slow_down("replace", seconds=2.5)
    check(status=1)


@pytest.mark.slow
def test_a_fault_that_is_found_while_a_slow_disk_writes_is_stored():
    late = [{"function": "cuIpcOpenMemHandle_v2", "delay_ms": 100}]
    simulate(healthy(4, link(2, 3, fault="corrupt"), calls=late))
    forked(check_on_a_slow_disk)
    assert forked(lambda: found("--passive", status=1)) == {"transfer_corrupt": [2, 3]}


@pytest.mark.slow
def test_a_healthy_node_on_a_slow_disk_is_healthy():
    simulate(healthy(2))
    slow_down("replace", seconds=2.5)
    assert found(status=0) == {}


@pytest.mark.slow
def test_a_disk_that_sticks_on_a_lock_does_not_keep_a_check_from_its_answer():
    simulate(healthy(2, link(0, 1, fault="corrupt")))
    slow_down("mkdir", seconds=600)
    report = cli("check", "--measure", "--timeout", "12", status=1)
    assert "transfer_corrupt" in report
    assert "does not answer: set TORCH_PEER_CACHE_DIR" in report


def test_a_users_own_folder_that_is_shut_may_hold_faults():
    folder = scratch()
    simulate(healthy(2), TORCH_PEER_CACHE_DIR=str(folder))

    def refuse(path, scandir=os.scandir):  # as no mode would shut root out
        if path == folder:
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    os.scandir = refuse
    assert found(status=3) == {"unread": []}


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
