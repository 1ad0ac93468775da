"""How the merge step of group_topology grows with the world, on synthetic reports."""

import json
import timeit
import tracemalloc

from _torch_peer.group.merge import Member, Row, merge
from _torch_peer.verify.rules import BY_ARGUMENT
from benchmarks.harness import report

GPUS_PER_HOST = 8


def reports(ranks: int, fabric_size: int | None) -> tuple[list[Member], list[Row]]:
    def uuid(rank: int) -> str:
        return f"{rank:036d}"

    members: list[Member] = []
    rows: list[Row] = []
    for rank in range(ranks):
        first = rank - rank % GPUS_PER_HOST
        fabric = f"{rank // fabric_size:036d}/1" if fabric_size else None
        members.append(Member(f"{first:036d}", "cuda", uuid(rank), fabric, False, "nvidia"))
        peers = [uuid(peer) for peer in range(first, first + GPUS_PER_HOST) if peer != rank]
        rows.append(dict.fromkeys(peers, (True, "nvswitch", "the driver gives access")))
    return members, rows


def measure(ranks: int, fabric_size: int | None) -> tuple[float, int, int]:
    members, rows = reports(ranks, fabric_size)
    seconds = min(timeit.repeat(lambda: merge(members, rows, {}, BY_ARGUMENT), number=1, repeat=9))
    tracemalloc.start()
    merge(members, rows, {}, BY_ARGUMENT)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak, len(json.dumps([members[-1]._asdict(), rows[-1]]))


def main() -> bool:
    met = []
    for label, size in ("no fabric", None), ("fabrics of 64", 64), ("one fabric", 10**6):
        small, large = measure(512, size), measure(5120, size)
        time, memory, sent = (after / before for before, after in zip(small, large, strict=True))
        figure = (
            f"{small[0] * 1e3:.0f} to {large[0] * 1e3:.0f} ms ({time:.1f}x), "
            f"{small[1] / 1e6:.1f} to {large[1] / 1e6:.1f} MB ({memory:.1f}x), "
            f"{small[2]} to {large[2]} bytes sent"
        )
        is_linear = max(time, memory) <= 15 and sent == 1
        met.append(report(f"merge, 512 to 5,120 ranks, {label}", figure, "about 10x", is_linear))
    return all(met)
