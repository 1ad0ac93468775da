"""The exchange between ranks at sizes where its tree has several levels, on threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from toolkit import eventually

from _torch_peer.errors import PeerError
from _torch_peer.group.exchange import run_round
from _torch_peer.group.tally import Tally
from _torch_peer.group.tree import FAN_IN, Tree
from _torch_peer.support.deadline import Deadline

#: No test waits this long, however slow the machine.
TIMEOUT = 300


def as_rank(store, rank, size, steps):
    """What `steps(round, rank)` returns, or the error's message."""
    try:
        return run_round(store, rank, size, Deadline(TIMEOUT), lambda current: steps(current, rank))
    except PeerError as error:
        return str(error)


def common_result(calls):
    first, *others = [call.result() for call in calls]
    assert others == [first] * len(others)
    return first


def on_threads(store, size, steps):
    with ThreadPoolExecutor(size) as pool:
        calls = [pool.submit(as_rank, store, rank, size, steps) for rank in range(size)]
    return common_result(calls)


def on_threads_that_tire(store, size, steps, absent):
    """The ranks' time to wait for the absent ones runs out once all the rest have reported."""
    present = [rank for rank in range(size) if rank not in absent]
    last_wait = Deadline(TIMEOUT)

    def steps_with_shared_wait(current, rank):
        current.last_wait = last_wait
        return steps(current, rank)

    def all_present_have_reported():
        first_step = Tree(store, f"0of{size}/1", size)
        silent = [found for found in first_step.search() if isinstance(found, int)]
        return set(silent).isdisjoint(present)

    with ThreadPoolExecutor(size) as pool:
        calls = [
            pool.submit(as_rank, store, rank, size, steps_with_shared_wait) for rank in present
        ]
        try:
            eventually(all_present_have_reported)
        finally:
            last_wait.at = time.monotonic()
    return common_result(calls)


def sum_by_thirds(current, rank):
    """Each third of the ranks adds up its squares on a board of its own."""
    board = f"board {rank % 3}"
    current.all_gather(lambda: current.post(board, rank * rank))
    return current.all_gather(lambda: sum(current.read(board).values()), number=rank + 5)


@pytest.mark.parametrize(
    "size", [FAN_IN, FAN_IN + 1, pytest.param(FAN_IN**2 + 1, marks=pytest.mark.slow)]
)
def test_every_rank_gets_every_report_and_nothing_is_left(size):
    store = dist.HashStore()
    sums = [0, 0, 0]
    for rank in range(size):
        sums[rank % 3] += rank * rank

    reports = on_threads(store, size, sum_by_thirds)
    assert reports.distinct == sums
    assert reports.picks == [rank % 3 for rank in range(size)]
    assert reports.least == 5
    assert store.num_keys() == 1  # the number of the next round


@pytest.mark.parametrize(
    ("absent", "named"),
    [
        ([17, 39], "17, 39"),
        (range(16, 40), "16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31 and more"),
    ],
)
def test_missing_ranks_are_named(absent, named):
    message = on_threads_that_tire(dist.HashStore(), 40, sum_by_thirds, absent)
    assert message == f"group_topology timed out after {TIMEOUT} s waiting for ranks {named}"


def test_a_rank_that_stops_on_its_way_up_the_tree_loses_no_report():
    store = dist.HashStore()
    size = FAN_IN + 1
    last_rank = FAN_IN
    Tree(store, f"0of{size}/1", size).submit(last_rank, Tally(['{"value": "last"}'], [0]))
    root = f"0of{size}/1/0+{FAN_IN**2}"
    store.delete_key(root)
    store.delete_key(f"{root}/count")

    def steps(current, rank):
        return current.all_gather(lambda: 0)

    reports = on_threads_that_tire(store, size, steps, absent=[last_rank])
    assert reports.distinct == [0, "last"]
    assert reports.picks == [0] * FAN_IN + [1]


class WatchedStore:
    """It notes which counters are waited on: adding 0 is how a rank reads one."""

    def __init__(self):
        self._store = dist.HashStore()
        self.awaited = set()

    def add(self, key, amount):
        if amount == 0:
            self.awaited.add(key)
        return self._store.add(key, amount)

    def __getattr__(self, name):
        return getattr(self._store, name)


@pytest.mark.parametrize(("size", "last_round"), [(3, "0of3"), (4, "1of4")])
def test_a_dead_ranks_seat_and_report_do_not_hold_up_a_restart(size, last_round):
    store = WatchedStore()
    store.add("0of4/seat/1", 1)
    store.add("0of4/present", 1)
    Tree(store, "0of4/1", 4).submit(1, Tally(['{"value": "dead"}'], [0]))
    has_joined = threading.Event()

    def steps(current, rank):
        has_joined.set()
        current.all_gather(lambda: None)
        return current.all_gather(lambda: rank).distinct

    with ThreadPoolExecutor(size) as pool:
        # Rank 0 goes first, so that it is in the dead rank's round if the size is still 4.
        calls = [pool.submit(as_rank, store, 0, size, steps)]
        eventually(has_joined.is_set)
        calls += [pool.submit(as_rank, store, rank, size, steps) for rank in range(1, size)]
    assert common_result(calls) == list(range(size))
    # Rank 0 waits for the living to leave, and never for the dead rank.
    eventually(lambda: f"{last_round}/present" in store.awaited)
    assert store.awaited == {f"{last_round}/present"}
