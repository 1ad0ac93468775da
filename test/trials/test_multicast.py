"""supports_multicast: the driver's claim, and the trial of it."""

import os
import time
import warnings

import pytest
import torch
from toolkit import (
    as_cpu_build,
    change_machine,
    events,
    healthy,
    is_running,
    link,
    on,
    processes,
    shipped,
    simulate,
    simulated,
)

from torch_peer import (
    InvalidDeviceError,
    PeerError,
    PeerWarning,
    supports_multicast,
    verify_peer_access,
)

pytestmark = simulated

BIND = "cuMulticastBindMem"


def h100(*calls, **changes):
    return shipped("hgx-h100", calls=list(calls), **changes)


def test_it_is_proved_once_in_a_helper_on_only_the_devices_asked_about():
    simulate(h100())
    assert supports_multicast([2, "cuda:5", 7])
    assert supports_multicast([7, 5, 2])
    assert events("multicast_bound") == [(2,), (5,), (7,)]
    assert len(processes()) == 1
    assert events("context_created") == []
    assert events("allocated", os.getpid()) == []
    assert supports_multicast()
    assert len(events("multicast_bound")) == 3 + 8


@pytest.mark.parametrize(
    "machine",
    [
        h100({"function": BIND, "error": 401}),
        h100({"function": "cuMulticastAddDevice", "error": 401, "device": 1}),
        h100({"function": "cuMemMap", "error": 801}),
        h100({"function": BIND, "error": 401}, traits={0: "exclusive"}),
        h100(traits={1: "fabric_failed"}),
    ],
    ids=["bind", "add", "map", "exclusive", "fabric"],
)
def test_a_claim_that_fails_in_use_is_false(machine):
    simulate(machine)
    warnings.simplefilter("error", PeerWarning)
    assert supports_multicast([0, 1]) is False


@pytest.mark.parametrize("machine", [shipped("dgx1-v100"), h100(driver_version=12000)])
def test_without_the_claim_nothing_is_tried(machine):
    simulate(machine)
    assert supports_multicast() is False
    assert processes() == set()


@pytest.mark.parametrize("vendor", ["amd", "intel"])
def test_other_vendors(vendor):
    device_type = on(vendor, healthy(2))
    assert supports_multicast([f"{device_type}:0", 1]) is False
    assert processes() == set()


def test_a_short_stall_is_survived():
    simulate(h100({"function": BIND, "error": 802, "times": 2}))
    assert supports_multicast([0, 1])
    assert events("context_created") == []


def test_a_bind_that_hangs_is_false_within_the_limit(caplog):
    timeout = 10
    simulate(h100({"function": BIND, "delay_ms": 600_000}), TORCH_PEER_TIMEOUT=str(timeout))
    began = time.monotonic()
    assert supports_multicast([0, 1]) is False
    seconds = time.monotonic() - began
    # The bind gets half of the timeout: it is neither cut short, nor left to use up the rest.
    assert seconds >= timeout / 2
    assert seconds < timeout
    assert "binding memory to a multicast object: no answer in 5 s" in caplog.text
    (helper,) = processes()
    assert not is_running(helper)

    # The hang is remembered, so the next caller does not wait for it again.
    assert supports_multicast([0, 1]) is False
    assert processes() == {helper}


def test_a_driver_that_wants_contexts_gets_them():
    simulate(h100({"function": "cuMulticastCreate", "error": 201, "times": 1}))
    assert supports_multicast([0, 3])
    assert events("context_created") == [(0,), (3,)]


def test_an_odd_error_without_contexts_is_no_evidence():
    simulate(h100({"function": "cuMulticastCreate", "error": 1}, traits={0: "exclusive"}))
    with pytest.warns(PeerWarning, match="exclusive"):
        assert supports_multicast([0, 1])


def test_a_pair_that_is_known_to_be_faulty_is_in_no_team():
    simulate(shipped("hgx-h100", link(1, 0, fault="zeros")))
    assert supports_multicast([0, 1])
    assert not verify_peer_access([0, 1])
    assert not supports_multicast([0, 1])
    assert supports_multicast([0, 2])


def test_full_switches_are_asked_again():
    simulate(h100({"function": BIND, "error": 2}))
    assert not supports_multicast([0, 1])
    change_machine(h100())
    assert supports_multicast([0, 1])


def test_any_other_error_is_remembered():
    simulate(h100({"function": BIND, "error": 401}))
    assert not supports_multicast([0, 1])
    change_machine(h100())
    assert not supports_multicast([0, 1])


def test_a_trial_that_cannot_run_leaves_the_drivers_word_and_a_warning():
    machine = simulate(h100(traits={1: "full"}))
    with pytest.warns(PeerWarning, match="multicast rests on the driver's word.*full") as warned:
        assert supports_multicast([0, 1])
    key = machine["devices"][1]["uuid"].removeprefix("GPU-")
    assert f"preparing GPU {key}: " in str(warned[0].message)


def test_arguments_and_driver_errors():
    simulate(h100({"function": "cuDeviceGetAttribute", "error": 999, "device": 4}))
    as_cpu_build()  # or torch's own start would meet the error first
    assert supports_multicast([]) is False
    assert supports_multicast([0]) is False
    for bad, error in [([0, 0], InvalidDeviceError), ([0, 8], InvalidDeviceError), (0, TypeError)]:
        with pytest.raises(error):
            supports_multicast(bad)
    with pytest.raises(PeerError, match="CUDA_ERROR_UNKNOWN"):
        supports_multicast([0, 4])


def test_it_folds():
    simulate(h100(traits={2: "fabric_failed"}))

    @torch.compile(fullgraph=True, backend="eager")
    def step(x, peer):
        return x + 1 if supports_multicast([0, peer]) else x - 1

    assert [step(torch.zeros(()), peer).item() for peer in (1, 2)] == [1, -1]
