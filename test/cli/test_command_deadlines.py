"""Every command ends by its deadline, says what it knows, and names what stuck."""

import json

import pytest
from toolkit import case, cli, healthy, simulate, simulated

pytestmark = [simulated, pytest.mark.slow]

STUCK = "nvmlDeviceGetP2PStatus has not returned"


def words(text):
    return " ".join(text.split())


def test_the_report_shows_the_devices_and_their_access_when_the_links_stick():
    simulate(case("stuck-nvml"))
    output = cli("--timeout", "3", status=3)
    assert "  1  Card" in output
    assert "!?" in output
    assert STUCK in output


def test_a_machine_file_is_still_written_when_the_links_stick():
    simulate(case("stuck-nvml"))
    output = cli("--format", "json", "--timeout", "3", status=3)
    document, _ = json.JSONDecoder().raw_decode(output)
    assert [device["name"] for device in document["devices"]] == ["Card", "Card"]
    assert STUCK in output


def test_a_stuck_query_is_named():
    simulate(healthy(2, calls=[{"function": "cuDeviceCanAccessPeer", "delay_ms": 600_000}]))
    assert "cuDeviceCanAccessPeer has not returned" in cli("--timeout", "2", status=4)


@pytest.mark.parametrize("function", ["cuDevicePrimaryCtxRetain", "cuMemAlloc_v2"])
def test_a_call_that_sticks_in_a_helper_is_named(function):
    simulate(healthy(1, calls=[{"function": function, "delay_ms": 600_000}]))
    assert f"{function} has not returned" in words(cli("check", "--timeout", "5", status=3))


def test_a_call_that_sticks_while_tidying_up_is_named():
    simulate(healthy(1, calls=[{"function": "cuCtxPopCurrent_v2", "delay_ms": 600_000}]))
    assert "cuCtxPopCurrent_v2 has not returned" in words(cli("check", "--timeout", "5", status=3))


def test_selfcheck_goes_on_after_a_part_that_sticks():
    simulate(case("stuck-nvml"))
    output = cli("selfcheck", "--timeout", "9", status=3)
    assert "answered by:" in output
    assert f"STUCK: the description did not end within 9 s: {STUCK}" in output
    assert "transfers, within device 0" in output
