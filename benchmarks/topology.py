"""How topology() grows with the machine."""

import timeit

import torch_peer
from benchmarks.harness import call_on, nvswitch_machine, report
from torch_peer import sim


def seconds() -> float:
    return min(timeit.repeat(torch_peer.topology, number=1, repeat=15))


def link_state_reads() -> int:
    torch_peer.topology()
    reads = ("nvmlDeviceGetFieldValues", "nvmlDeviceGetNvLinkState")
    return sum(event.name in reads for event in sim.events())


def main() -> bool:
    met, baseline = [], None
    for gpus in (8, 16, 64):
        taken = call_on(nvswitch_machine(gpus), seconds)
        per_pair = taken / (gpus * (gpus - 1))
        baseline = baseline or per_pair
        figure = f"{taken * 1e3:.1f} ms, {per_pair / baseline:.2f}x the time per pair at 8 GPUs"
        met.append(report(f"topology(), {gpus} GPUs", figure, "1x", per_pair <= baseline))
        reads = call_on(nvswitch_machine(gpus, trace=True), link_state_reads)
        met.append(report("  NVLink state reads", str(reads), "one per GPU", reads == gpus))
    return all(met)
