"""The query beside torch.cuda.can_device_access_peer. It needs a CUDA build of torch."""

import math
import statistics
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

import torch

import torch_peer
from _torch_peer.describe.machine import Machine
from _torch_peer.sim import machines
from benchmarks.harness import call_on, nvswitch_machine, report, run_on

FIRST_QUERY = """
import time, torch, torch_peer
start = time.perf_counter()
{}.can_device_access_peer(0, 1)
print(time.perf_counter() - start)
"""
# On a tested machine, so that there is a cache. It includes the imports and the watching thread.
LOOKING_FOR_FAULTS = """
import subprocess, sys, time, torch_peer
subprocess.run([sys.executable, "-c", "from _torch_peer import cli; cli.main(['check'])"])
look, seconds = torch_peer._access.standing_faults, []
def timed(*arguments):
    start = time.perf_counter()
    faults = look(*arguments)
    seconds.append(time.perf_counter() - start)
    return faults
torch_peer._access.standing_faults = timed
torch_peer.can_device_access_peer(0, 1)
print(*seconds)
"""
SWITCHED_OFF = """
import importlib.metadata, os, time
os.environ.pop("TORCH_PEER_PATCH", None)
groups = "torch.backends", "vllm.general_plugins", "sglang.srt.plugins"
entries = [importlib.metadata.entry_points(group=group)["torch_peer"] for group in groups]
start = time.perf_counter()
for entry in entries:
    entry.load()()
print(time.perf_counter() - start)
"""
PYTEST_PLUG_IN = """
import time
start = time.perf_counter()
import pytest
loaded = time.perf_counter()
import _torch_peer.sim.pytest_plugin
print((time.perf_counter() - loaded) / (loaded - start))
"""

IMPORT = """
import os, time, torch
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
memory, start = resident(), time.perf_counter()
import torch_peer
print([time.perf_counter() - start, resident() - memory])
"""


def warm(peer: int = 1) -> dict[str, float]:
    """Nanoseconds a call, for each way to ask whether device 0 reaches `peer`."""
    names = {
        "ours": torch_peer.can_device_access_peer,
        "theirs": torch.cuda.can_device_access_peer,
        "a": torch.device("cuda:0"),
        "b": torch.device("cuda", peer),
    }
    torch_peer.patch_torch()
    names["patched"] = torch.cuda.can_device_access_peer
    calls = {
        "ours": f"ours(0, {peer})",
        "patched": f"patched(0, {peer})",
        "theirs": f"theirs(0, {peer})",
        "ours, devices": "ours(a, b)",
        "theirs, devices": "theirs(a, b)",
    }
    return _best_nanoseconds(calls, names)


def warm_to_empty() -> float:
    """Against an empty function of the same process, so that two vendors can be compared."""
    torch.version.cuda = None  # as a CPU build, on which cuda may mean either vendor
    torch.backends.cuda.is_built = lambda: False
    names = {"ours": torch_peer.can_device_access_peer, "empty": lambda device, peer: None}
    times = _best_nanoseconds({"ours": "ours(0, 1)", "empty": "empty(0, 1)"}, names)
    return times["ours"] / times["empty"]


def _best_nanoseconds(calls: dict[str, str], names: dict[str, Any]) -> dict[str, float]:
    """The best of 200 rounds, taken in turn so that drift hits all calls alike."""
    # Ten calls in a row, so that the figure is the call's and not the timing loop's.
    timers = {label: timeit.Timer(f"{call};" * 10, globals=names) for label, call in calls.items()}
    best = dict.fromkeys(calls, math.inf)
    for _ in range(200):
        for label, timer in timers.items():
            best[label] = min(best[label], timer.timeit(200) / 2000 * 1e9)
    return best


def report_warm(times: dict[str, float]) -> list[bool]:
    """Prints the result of `warm`, and returns whether each target is met."""
    met = []
    for label, our_call, their_call, target in (
        ("warm query, ints", "ours", "theirs", 25),
        ("warm query, torch.device", "ours, devices", "theirs, devices", 8),
        ("torch's query after patch_torch()", "patched", "theirs", 5),
    ):
        ours = times[our_call]
        theirs = times[their_call]
        figure = f"{ours:.0f} ns against {theirs:.0f} ns: {theirs / ours:.1f}x faster"
        met.append(report(label, figure, f"{target}x", theirs / ours >= target))
    return met


def _report_vendors(machine: Machine) -> bool:
    nvidia = call_on(machine, warm_to_empty)
    amd = call_on(machines.load("mi300x"), warm_to_empty)
    figure = f"NVIDIA {nvidia:.2f}x its time, AMD {amd:.2f}x"
    return report("warm query, to an empty function", figure, "alike", amd <= 1.15 * nvidia)


def _report_first_query(machine: Machine) -> list[bool]:
    our_times = []
    their_times = []
    for _ in range(9):
        our_times.append(run_on(machine, FIRST_QUERY.format("torch_peer")))
        their_times.append(run_on(machine, FIRST_QUERY.format("torch.cuda")))
    ours = statistics.median(our_times) * 1e3
    theirs = statistics.median(their_times) * 1e3
    figure = f"{ours:.2f} ms against {theirs:.2f} ms: {ours / theirs:.2f}x its time"
    is_quick = report("first query", figure, "3x", ours <= 3 * theirs)

    seconds = _median_of(machine, LOOKING_FOR_FAULTS)
    figure = f"{seconds * 1e3:.2f} ms"
    return [is_quick, report("  of which looking for known faults", figure, "1 ms", seconds < 1e-3)]


def _report_entry_points(machine: Machine) -> list[bool]:
    seconds = _median_of(machine, SWITCHED_OFF)
    share = _median_of(machine, PYTEST_PLUG_IN)
    figure = f"{seconds * 1e3:.2f} ms"
    return [
        report("entry points, without TORCH_PEER_PATCH", figure, "1 ms", seconds < 1e-3),
        report("the pytest plug-in", f"{share:.2%} of 'import pytest'", "1%", share < 0.01),
    ]


def _report_import(machine: Machine, label: str, *python_path: Path) -> bool:
    runs = [run_on(machine, IMPORT, *python_path) for _ in range(7)]
    seconds = statistics.median(seconds for seconds, _ in runs)
    memory = statistics.median(memory for _, memory in runs)
    figure = f"{seconds * 1e3:.1f} ms, {memory / 1e6:.1f} MB"
    return report(label, figure, "10 ms, 5 MB", seconds < 0.01 and memory <= 5e6)


def _median_of(machine: Machine, code: str) -> float:
    return float(statistics.median(run_on(machine, code) for _ in range(15)))


def _write_packages(folder: Path, count: int) -> None:
    for number in range(count):
        package = folder / f"package{number}-1.dist-info"
        package.mkdir()
        (package / "METADATA").write_text(f"Name: package{number}\nVersion: 1\n")
        (package / "entry_points.txt").write_text("[console_scripts]\nrun = package:main\n")


def main() -> bool:
    if not torch.version.cuda:
        sys.exit("The query benchmark compares with torch.cuda, so it needs a CUDA build of torch.")
    machine = nvswitch_machine(8)
    met = report_warm(call_on(machine, warm))
    met.append(_report_vendors(machine))
    met += _report_first_query(machine)
    met += _report_entry_points(machine)
    met.append(_report_import(machine, "import after torch"))
    with tempfile.TemporaryDirectory() as folder:
        _write_packages(Path(folder), 400)
        met.append(_report_import(machine, "  with 400 more packages", Path(folder)))
    return all(met)
