"""The whole exchange of group_topology, against a real TCPStore.

Threads stand in for up to 500 ranks, and prepared keys for the rest of 100,000. What a rank would
learn from its GPUs is made up: like hosts of eight.
"""

import datetime
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch.distributed as dist

from _torch_peer.errors import PeerError
from _torch_peer.evidence.explain import BY_ARGUMENT
from _torch_peer.group import local
from _torch_peer.group.agree import agree
from _torch_peer.group.tally import Tally
from _torch_peer.group.topology import Cell, GroupTopology
from _torch_peer.group.tree import FAN_IN, Tree
from _torch_peer.support.deadline import Deadline
from benchmarks.harness import report

GPUS_PER_HOST, GPUS_PER_RACK = 8, 72
LARGE = 100_000


class CountingStore:
    """One rank's view of the store."""

    def __init__(self, store: Any) -> None:
        self.store = store
        self.requests = self.fetched = 0
        self.appended: list[tuple[str, Any]] = []

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def request(*arguments: Any) -> Any:
            answer = getattr(self.store, name)(*arguments)
            self.requests += 1
            self.fetched += len(answer) if isinstance(answer, bytes) else 8
            if name == "append":
                self.appended.append(arguments)
            return answer

        return request


@contextmanager
def made_up_gpus(has_fabric: bool) -> Iterator[None]:
    def own_member(backend: Any, rank: int, *_: Any) -> local.Member:
        fabric = f"{rank // GPUS_PER_RACK:036d}/1" if has_fabric else None
        address = f"0000:{rank % GPUS_PER_HOST:02x}:00.0"
        host = f"{rank // GPUS_PER_HOST:036d}"
        return local.Member(host, "cuda", f"{rank:036d}", fabric, "nvidia", address)

    def own_row(backend: Any, me: local.Member, near: Any, deadline: Deadline) -> local.Row:
        reason = "the driver gives access over a link of kind nvswitch"
        cell = Cell(True, reason, "nvswitch", True, 18, "SYS", 450.0)
        return {member.key: cell for member in near if member != me}

    with mock.patch.multiple(local, own_member=own_member, own_row=own_row):
        yield


def new_store() -> Any:
    limit = datetime.timedelta(seconds=60)
    return dist.TCPStore("127.0.0.1", 0, None, True, limit, False)  # type: ignore[attr-defined]


def as_rank(store: Any, rank: int, size: int, verify: bool, seconds: float) -> GroupTopology | str:
    def own_device(deadline: Deadline) -> Any:
        return mock.NonCallableMock(source="this benchmark"), rank, False

    try:
        return agree(store, rank, size, own_device, verify, Deadline(seconds), BY_ARGUMENT)
    except PeerError as error:
        return str(error)


def on_threads(size: int, verify: bool = False, missing: int | None = None) -> list[CountingStore]:
    server = new_store()
    stores = {rank: CountingStore(server.clone()) for rank in range(size) if rank != missing}
    start = threading.Barrier(len(stores))

    def rank_main(rank: int) -> GroupTopology | str:
        start.wait()
        return as_rank(stores[rank], rank, size, verify, 60 if missing is None else 10)

    with ThreadPoolExecutor(len(stores)) as pool:
        first, *others = pool.map(rank_main, stores)
    assert all(other == first for other in others), {first, *others}
    assert isinstance(first, GroupTopology) if missing is None else f"rank {missing}" in str(first)
    return list(stores.values())


def in_large_group(key: str) -> str:
    return key.replace(f"of{GPUS_PER_RACK}/", f"of{LARGE}/")


def busiest_of_many(verify: bool) -> tuple[int, float]:
    """Bytes and seconds for a rank that is the last to reach every node of the tree."""
    sent: dict[str, dict[int, Tally]] = {}
    submit = Tree.submit

    def recording(tree: Tree, rank: int, tally: Tally) -> Tally | None:
        sent.setdefault(tree._prefix, {})[rank] = tally
        return submit(tree, rank, tally)

    with mock.patch.object(Tree, "submit", recording):
        rack = on_threads(GPUS_PER_RACK, verify)
    server = new_store()
    for key, value in (entry for store in rack[1:] for entry in store.appended):
        if "/board/" in key:
            server.append(in_large_group(key), value)
    for step, reports in sent.items():
        tree, span = Tree(server, in_large_group(step), LARGE), 1
        while span < LARGE:
            for first in range(span, min(span * FAN_IN, LARGE), span):
                ranks = range(first, min(first + span, LARGE))
                tally = Tally.join(reports[rank % GPUS_PER_RACK] for rank in ranks)
                tree.submit(first, tally, span)
            span *= FAN_IN
    store, began = CountingStore(server), time.perf_counter()
    peers = as_rank(store, 0, LARGE, verify, 600)
    seconds = time.perf_counter() - began
    assert isinstance(peers, GroupTopology), peers
    assert peers.can_access(LARGE - 1, LARGE - 2) and not peers.can_access(0, LARGE - 1)
    return store.fetched, seconds


def main() -> bool:
    warnings.filterwarnings("ignore", ".*there is no transfer test")
    met = []
    for label, missing in ("all there", None), ("one missing", 7):
        with made_up_gpus(False):
            small, large = ([s.requests for s in on_threads(n, False, missing)] for n in (50, 500))
        means = [round(statistics.mean(counts)) for counts in (small, large)]
        figure = f"mean {means[0]} to {means[1]}, most {max(small)} to {max(large)}"
        is_level = means[1] <= 1.5 * means[0] and max(large) <= 1.5 * max(small)
        met.append(report(f"requests, 50 to 500 ranks, {label}", figure, "1.5x", is_level))
    cases = ("no fabric", False, False), ("racks of 72", True, False), ("verify", False, True)
    for label, has_fabric, verify in cases:
        with made_up_gpus(has_fabric):
            fetched, seconds = busiest_of_many(verify)
        figure = f"{fetched / 1e3:.0f} KB fetched, {seconds:.1f} s"
        is_met = fetched < 100e3 and seconds < 10
        met.append(report(f"busiest of 100,000 ranks, {label}", figure, "100 KB, 10 s", is_met))
    return all(met)
