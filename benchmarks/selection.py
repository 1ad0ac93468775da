"""select_devices beside brute force at 16 GPUs, and its time at 64."""

import itertools
import json
import random
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch_peer
from _torch_peer.describe import machine_file
from _torch_peer.sim import machines
from benchmarks.harness import call_on, report


def chosen(count: int) -> tuple[int, ...] | None:
    with suppress(torch_peer.PeerError):
        return torch_peer.select_devices(count)
    return None


def differences() -> int:
    machine = torch_peer.topology()
    indices = range(len(machine.devices))
    speeds = {p: machine.link(*p).bandwidth or 0 for p in itertools.combinations(indices, 2)}

    def rank(group: tuple[int, ...]) -> tuple[float, float, int, tuple[int, ...]]:
        rates = [speeds[pair] for pair in itertools.combinations(group, 2)]
        nodes = {machine.devices[index].numa_node for index in group}
        return -min(rates, default=1), -sum(rates), len(nodes), group

    best = (min(map(rank, itertools.combinations(indices, n + 1))) for n in indices)
    return sum(chosen(len(group)) != (group if least else None) for least, _, _, group in best)


def slowest() -> float:
    chosen(1)  # starts the driver
    seconds = []
    for count in range(1, 65):
        start = time.perf_counter()
        chosen(count)
        seconds.append(time.perf_counter() - start)
    return max(seconds)


def layouts(gpus: int) -> Iterator[tuple[str, machine_file.Machine]]:
    dice, everyone = random.Random(gpus), list(range(gpus))
    pcie = {"between": everyone, "access": True, "pcie_path": "SYS"}
    pairs = list(itertools.combinations(everyone, 2))
    mesh = machines.load("dgx1-v100").topology.links()

    def bridge(pair: Any, count: int | None) -> dict[str, Any]:
        return {"between": pair, "kind": "nvlink", "count": count}

    switch = pcie | {"kind": "nvswitch", "count": 18}
    broken = [{"between": pair, "access": False} for pair in dice.sample(pairs, gpus // 2)]
    wirings: dict[str, list[Any]] = {
        "one switch": [switch],
        "a switch, some pairs refused": [switch, *broken],
        "bridged pairs": [pcie, *(bridge((n, n + 1), 12) for n in everyone[::2])],
        "cube meshes": [pcie]
        + [
            bridge((a + n, b + n), k.count)
            for (a, b), k in mesh.items()
            if k.count
            for n in everyone[::8]
        ],
        "random links": [
            pcie,
            *(bridge(p, dice.randint(2, 3)) for p in dice.sample(pairs, 2 * gpus)),
            *broken,
        ],
    }
    slot = {"generation": 4, "width": 16}
    devices = [{"name": "GPU", "numa_node": n * 4 // gpus, "pcie": slot} for n in everyone]
    for name, links in wirings.items():
        document = {"format": machine_file.FORMAT, "version": 2, "vendor": "nvidia"}
        yield (
            name,
            machines.parse(json.dumps(document | {"devices": devices, "links": links}).encode()),
        )


def main() -> bool:
    wrong = sum(call_on(machine, differences) for _, machine in layouts(16))
    figure = f"{wrong} of 80 answers differ from brute force"
    met = [report("select_devices, 16 GPUs", figure, "none", wrong == 0)]
    for name, machine in layouts(64):
        seconds = call_on(machine, slowest)
        met.append(
            report(
                f"  64 GPUs, {name}", f"{seconds:.2f} s at the slowest count", "1 s", seconds < 1
            )
        )
    return all(met)
