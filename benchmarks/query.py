"""The query beside torch.cuda.can_device_access_peer. It needs a CUDA build of torch."""

import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import torch

import torch_peer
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


def warm() -> dict[str, float]:
    """Nanoseconds a call: the best of 200 rounds, taken in turn so that drift hits all alike."""
    names = {
        "ours": torch_peer.can_device_access_peer,
        "theirs": torch.cuda.can_device_access_peer,
        "a": torch.device("cuda:0"),
        "b": torch.device("cuda:1"),
    }
    torch_peer.patch_torch()
    names["patched"] = torch.cuda.can_device_access_peer
    calls = [
        "ours(0, 1)",
        "patched(0, 1)",
        "theirs(0, 1)",
        "ours(a, b)",
        "theirs(a, b)",
    ]
    # Ten calls in a row, so that the figure is the call's and not the timing loop's.
    timers = {call: timeit.Timer(f"{call};" * 10, globals=names) for call in calls}
    rounds = [{call: timer.timeit(200) for call, timer in timers.items()} for _ in range(200)]
    return {call: min(seconds[call] for seconds in rounds) / 2000 * 1e9 for call in calls}


def warm_to_empty() -> float:
    """Against an empty function of the same process, so that two vendors can be compared."""
    torch.version.cuda = None  # as a CPU build, on which cuda may mean either vendor
    torch.backends.cuda.is_built = lambda: False
    names = {"ours": torch_peer.can_device_access_peer, "empty": lambda device, peer: None}
    timers = [timeit.Timer(f"{name}(0, 1);" * 10, globals=dict(names)) for name in names]
    ours, empty = map(min, zip(*([t.timeit(200) for t in timers] for _ in range(200)), strict=True))
    return float(ours / empty)


def main() -> bool:
    if not torch.version.cuda:
        sys.exit("The query benchmark compares with torch.cuda, so it needs a CUDA build of torch.")
    machine = nvswitch_machine(8)
    met = []
    times = call_on(machine, warm)
    for label, arguments, target in ("ints", "(0, 1)", 25), ("torch.device", "(a, b)", 8):
        ours, theirs = times[f"ours{arguments}"], times[f"theirs{arguments}"]
        figure = f"{ours:.0f} ns against {theirs:.0f} ns: {theirs / ours:.1f}x faster"
        met.append(report(f"warm query, {label}", figure, f"{target}x", theirs / ours >= target))
    ours, theirs = times["patched(0, 1)"], times["theirs(0, 1)"]
    figure = f"{ours:.0f} ns against {theirs:.0f} ns: {theirs / ours:.1f}x faster"
    met.append(report("torch's query after patch_torch()", figure, "5x", theirs / ours >= 5))
    nvidia, amd = (call_on(m, warm_to_empty) for m in (machine, machines.load("mi300x")))
    figure = f"NVIDIA {nvidia:.2f}x its time, AMD {amd:.2f}x"
    met.append(report("warm query, to an empty function", figure, "alike", amd <= 1.15 * nvidia))

    modules = ("torch_peer", "torch.cuda")
    firsts = [[run_on(machine, FIRST_QUERY.format(m)) for m in modules] for _ in range(9)]
    ours, theirs = (statistics.median(column) * 1e3 for column in zip(*firsts, strict=True))
    figure = f"{ours:.2f} ms against {theirs:.2f} ms: {ours / theirs:.2f}x its time"
    report("first query", figure)

    seconds = statistics.median(run_on(machine, LOOKING_FOR_FAULTS) for _ in range(15))
    figure = f"{seconds * 1e3:.2f} ms"
    met.append(report("  of which looking for known faults", figure, "1 ms", seconds < 1e-3))

    seconds = statistics.median(run_on(machine, SWITCHED_OFF) for _ in range(15))
    figure = f"{seconds * 1e3:.2f} ms"
    met.append(report("entry points, without TORCH_PEER_PATCH", figure, "1 ms", seconds < 1e-3))

    share = statistics.median(run_on(machine, PYTEST_PLUG_IN) for _ in range(15))
    met.append(report("the pytest plug-in", f"{share:.2%} of 'import pytest'", "1%", share < 0.01))

    with tempfile.TemporaryDirectory() as name:
        for number in range(400):
            (package := Path(name, f"package{number}-1.dist-info")).mkdir()
            (package / "METADATA").write_text(f"Name: package{number}\nVersion: 1\n")
            (package / "entry_points.txt").write_text("[console_scripts]\nrun = package:main\n")
        for label, path in ("import after torch", []), ("  with 400 more packages", [Path(name)]):
            imports = [run_on(machine, IMPORT, *path) for _ in range(7)]
            seconds, memory = map(statistics.median, zip(*imports, strict=True))
            figure = f"{seconds * 1e3:.1f} ms, {memory / 1e6:.1f} MB"
            met.append(report(label, figure, "10 ms, 5 MB", seconds < 0.01 and memory <= 5e6))
    return all(met)
