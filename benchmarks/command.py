"""torch-peer on 8 GPUs, beside the import of torch that it does without."""

import os
import statistics
import subprocess
import sys

from benchmarks.harness import nvswitch_machine, report, simulation

# From a small process, since a child's peak memory starts at its parent's.
MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
assert status == 0
print(time.perf_counter() - start, usage.ru_maxrss * 1024)
"""


def main() -> bool:
    commands = [
        [os.path.join(os.path.dirname(sys.executable), "torch-peer")],
        [sys.executable, "-c", "import torch"],
    ]
    with simulation(nvswitch_machine(8)) as environment:

        def measure(command: list[str]) -> list[float]:
            output = subprocess.check_output(
                [sys.executable, "-c", MEASURE, *command], env=environment
            )
            return [float(word) for word in output.split()]

        rounds = [[measure(command) for command in commands] for _ in range(9)]
    (ours, memory), (theirs, torchs_memory) = (
        map(statistics.median, zip(*runs, strict=True)) for runs in zip(*rounds, strict=True)
    )
    speed = f"{ours * 1e3:.0f} ms against {theirs * 1e3:.0f} ms: {theirs / ours:.1f}x faster"
    size = f"{memory / 1e6:.0f} MB against {torchs_memory / 1e6:.0f} MB"
    met = [
        report("torch-peer against 'import torch'", speed, "10x", theirs / ours >= 10),
        report("  peak memory", size, "50 MB", memory < 50e6),
    ]
    return all(met)
