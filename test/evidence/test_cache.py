import json
import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
from toolkit import (
    Fork,
    changed,
    events,
    eventually,
    forked,
    healthy,
    later,
    link,
    processes,
    scratch,
    simulate,
    simulated,
)

from _torch_peer.drivers.native import NativeBackend
from _torch_peer.drivers.vendors import Nvidia
from _torch_peer.evidence import cache
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.support import host
from torch_peer import verify_peer_access as verify

pytestmark = simulated


def folder():
    return Path(os.environ["TORCH_PEER_CACHE_DIR"])


def own_cache():
    backend = NativeBackend(Nvidia())
    return cache.Cache(cache.scope_of(backend.vendor, backend.driver()))


def probes(**options):
    """How many pairs a call tests."""
    before = len(events("ipc_opened"))
    verify(**options)
    return len(events("ipc_opened")) - before


def test_a_cached_answer_starts_no_process_until_refreshed():
    simulate(healthy(3, link(0, 1, fault="zeros")))
    first = verify()
    started = processes()
    second = verify()
    assert [second[pair] for pair in second] == [first[pair] for pair in first]
    assert processes() == started
    assert probes(refresh=True) == 6


def test_the_cache_is_right_under_any_mask_and_is_filled_in():
    simulate(healthy(3, link(0, 1, fault="zeros")))

    def corrupt_pairs(mask):
        os.environ["CUDA_VISIBLE_DEVICES"] = mask
        result = verify()
        return [pair for pair in result if result[pair].status == "corrupt"]

    assert forked(corrupt_pairs, "0,1") == [(0, 1)]
    assert forked(corrupt_pairs, "1,0") == [(1, 0)]
    assert len(events("ipc_opened")) == 2
    assert forked(corrupt_pairs, "2,1,0") == [(2, 1)]
    assert len(events("ipc_opened")) == 6


def test_another_boot_or_probe_version_is_a_miss():
    simulate(healthy(2))
    assert probes() == 2
    original, host.BOOT_ID_FILE = host.BOOT_ID_FILE, scratch() / "boot_id"
    host.BOOT_ID_FILE.write_text("another host, or another boot")
    assert probes() == 2
    host.BOOT_ID_FILE = original
    assert probes() == 0
    cache.TEST_VERSION += 1
    assert probes() == 2


def test_another_driver_is_a_miss():
    simulate(healthy(2))
    machine_file = Path(os.environ["TORCH_PEER_SIMULATION"], "machine")
    assert [forked(probes), forked(probes)] == [2, 0]
    machine_file.write_text(machine_file.read_text().replace(" 13000 ", " 13010 "))
    assert forked(probes) == 2


def test_a_simulated_result_serves_nothing_but_its_own_simulation():
    simulate(healthy(2))
    verify()
    assert len(own_cache().read()) == 2
    # The same UUIDs, driver and boot, as when a machine replays its own dump.
    del os.environ["TORCH_PEER_SIMULATION"]
    assert own_cache().read() == []


@pytest.mark.parametrize("fault", ["hang", "crash"])
def test_a_fault_that_may_pass_is_tested_again_after_ten_minutes(fault):
    simulate(healthy(2, link(0, 1, fault=fault)))
    assert forked(lambda: verify(timeout=6))[0, 1].status != "verified"
    for minutes, tested in [(9, 0), (11, 1)]:
        with later(minutes):
            assert forked(lambda: probes(timeout=6)) == tested


def test_corruption_and_passes_outlast_that():
    simulate(healthy(2, link(0, 1, fault="zeros")))
    verify()
    with later(60 * 24 * 30):
        assert probes() == 0
        assert verify()[0, 1].status == "corrupt"


def test_what_could_not_be_tested_is_tried_again():
    simulate(healthy(2, traits={0: "full"}))
    assert verify()[0, 1].status == "inconclusive"
    started = processes()
    verify()
    assert processes() > started


@pytest.mark.slow
def test_eight_ranks_starting_together_run_one_probe_even_with_a_hang():
    simulate(changed(healthy(3), link(0, 1, fault="hang")))
    ranks = [Fork(lambda: repr(verify())) for _ in range(8)]
    assert {rank.result() for rank in ranks} == {"<Verification: 1 timeout, 5 verified>"}
    assert len(events("ipc_opened")) == 6


def test_threads_run_one_probe():
    simulate(healthy(3))
    results = []
    threads = [threading.Thread(target=lambda: results.append(verify().ok)) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert results == [True] * 4
    assert len(events("ipc_opened")) == 6


def test_a_killed_lock_holder_blocks_nobody_and_a_live_one_only_until_the_deadline():
    simulate(healthy(3, link(0, 1, fault="hang")))
    holder = Fork(lambda: verify([0, 1], timeout=600))
    eventually(lambda: events("hung"))
    assert verify([1, 2], timeout=2)[1, 2].status == "inconclusive"
    holder.kill()
    assert verify([1, 2]).ok


def test_the_cache_is_private_and_under_xdg_cache_home():
    simulate(healthy(2), XDG_CACHE_HOME=str(scratch()))
    del os.environ["TORCH_PEER_CACHE_DIR"]
    os.umask(0)
    forked(verify)
    home = Path(os.environ["XDG_CACHE_HOME"], "torch_peer")
    assert home.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in home.iterdir()} == {0o600}
    next(home.glob("*.json")).chmod(0o666)
    assert probes() == 2


def test_a_damaged_file_is_a_miss_and_is_mended():
    simulate(healthy(2, link(0, 1, fault="zeros")))
    forked(verify)
    (file,) = folder().glob("*.json")
    good = file.read_bytes()
    for bad in (
        good[:50],
        b"",
        b"[]",
        b"\xff" * 9,
        b"[" * 10**5,
        good.replace(b"wrong bytes", b"passed"),
    ):
        file.write_bytes(bad)
        assert forked(probes) == 2
        assert json.loads(file.read_bytes())
        assert forked(verify)[0, 1].status == "corrupt"


def test_a_write_that_runs_out_of_room_is_no_error_and_keeps_the_old_file():
    simulate(healthy(4))
    verify([0, 1])
    (file,) = folder().glob("*.json")
    before = file.read_bytes()
    # The stand-ins need files too, so only this process's writes are limited.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    entries = [((str(n), "owner"), Outcome(Cause.PASSED)) for n in range(200)]
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    assert not own_cache().write(entries)
    assert file.read_bytes() == before
    assert not list(folder().glob("*.tmp"))


@pytest.mark.parametrize("place", ["/proc/no-such-folder", "/dev/null/cache"])
def test_an_unwritable_folder_still_gives_the_answer(place):
    simulate(healthy(2), TORCH_PEER_CACHE_DIR=place)
    assert verify().ok


def test_files_of_long_gone_boots_are_removed():
    simulate(healthy(2))
    verify()
    old, other = folder() / f"verified-{'0' * 32}.json", folder() / "notes.json"
    for path in (old, other):
        shutil.copy(next(folder().glob("verified-*.json")), path)
        os.utime(path, (0, 0))
    verify(refresh=True)
    assert other.exists()
    assert not old.exists()
