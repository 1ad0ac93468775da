"""The last commit beside the baseline release: installing, and then testing 64 GPUs."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import BASELINE, checkout_of, install, report

GPUS = 64
TEST = """
import time, torch_peer
torch_peer.can_device_access_peer(0, 1)
start = time.perf_counter()
assert torch_peer.verify_peer_access(timeout=600).ok
print(time.perf_counter() - start)
"""


def seconds_to_test(site: Path) -> float:
    """On that release's own simulator, with contexts that cost nothing."""
    link = {"between": list(range(GPUS)), "kind": "nvswitch", "count": 18, "access": True}
    machine = {"format": "torch_peer.machine", "version": 1, "device_type": "cuda"}
    devices = [{"name": "Simulated GPU"}] * GPUS
    (site / "machine.json").write_text(json.dumps(machine | {"devices": devices, "links": [link]}))
    simulate = [sys.executable, "-m", "torch_peer", "simulate", "machine.json", "--"]
    variables = {**os.environ, "PYTHONPATH": str(site)}
    command = [*simulate, sys.executable, "-c", TEST]
    return float(subprocess.check_output(command, cwd=site, env=variables))


def main() -> bool:
    installs: dict[str, list[float]] = {"HEAD": [], BASELINE: []}
    tests: dict[str, list[float]] = {"HEAD": [], BASELINE: []}
    with tempfile.TemporaryDirectory() as name:
        sites = {}
        for turn, revision in enumerate([*installs] * 2):
            source, sites[revision] = Path(name, f"source{turn}"), Path(name, f"site{turn}")
            installs[revision].append(install(checkout_of(revision, source), sites[revision]))
        for revision in [*tests] * 4:  # in turn, so that drift hits both alike
            tests[revision].append(seconds_to_test(sites[revision]))
    ours, before = map(min, installs.values())
    figure = f"{ours:.1f} s against {before:.1f} s: {1 - ours / before:.0%} less"
    met = [report("installing beside torch", figure, "a third less", ours <= before * 2 / 3)]
    ours, before = map(min, tests.values())
    pairs = GPUS * (GPUS - 1)
    figure = (
        f"{ours:.1f} s, {ours / pairs * 1e3:.2f} ms a pair against {before / pairs * 1e3:.2f} ms"
    )
    figure += f": {before / ours:.1f}x cheaper"
    met.append(report(f"transfer test, {GPUS} GPUs", figure, "3x", before / ours >= 3))
    return all(met)
