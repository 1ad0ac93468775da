"""The exchange between ranks at sizes where its tree has several levels, on threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from _torch_peer.errors import PeerError
from _torch_peer.group.exchange import run_round
from _torch_peer.group.tally import Tally
from _torch_peer.group.tree import FAN_IN, Tree
from _torch_peer.support.deadline import Deadline


def on_threads(store, size, steps, absent=(), seconds=300):
    def rank_main(rank):
        try:
            return run_round(store, rank, size, Deadline(seconds), lambda r: steps(r, rank))
        except PeerError as error:
            return str(error)

    with ThreadPoolExecutor(size) as pool:
        first, *others = pool.map(rank_main, set(range(size)) - set(absent))
    assert all(other == first for other in others)
    return first


def thirds(current, rank):
    current.all_gather(lambda: current.post(f"board {rank % 3}", rank * rank))
    reports = current.all_gather(lambda: sum(current.read(f"board {rank % 3}").values()), rank + 5)
    return [reports.distinct[pick] for pick in reports.picks], len(reports.distinct), reports.least


@pytest.mark.parametrize(
    "size", [FAN_IN, FAN_IN + 1, pytest.param(FAN_IN**2 + 1, marks=pytest.mark.slow)]
)
def test_every_rank_gets_every_report_and_nothing_is_left(size):
    store = dist.HashStore()
    sums = [sum(n * n for n in range(rank % 3, size, 3)) for rank in range(size)]
    assert on_threads(store, size, thirds) == (sums, 3, 5)
    assert store.num_keys() == 1  # the number of the next round


@pytest.mark.parametrize(
    ("absent", "named"),
    [
        ([17, 39], "ranks 17, 39"),
        (range(16, 40), f"ranks {str(list(range(16, 32)))[1:-1]} and more"),
    ],
)
def test_missing_ranks_are_named(absent, named):
    message = on_threads(dist.HashStore(), 40, thirds, absent, seconds=2)
    assert message == f"group_topology timed out after 2 s waiting for {named}"


def test_a_rank_that_stops_on_its_way_up_the_tree_loses_no_report():
    store, size = dist.HashStore(), FAN_IN + 1
    Tree(store, f"0of{size}/1", size).submit(FAN_IN, Tally(['{"value": "last"}'], [0]))
    store.delete_key(f"0of{size}/1/0+{FAN_IN**2}")
    store.delete_key(f"0of{size}/1/0+{FAN_IN**2}/count")
    reports = on_threads(store, size, lambda r, _: r.all_gather(lambda: 0), [FAN_IN], seconds=2)
    assert (reports.distinct, reports.picks) == ([0, "last"], [0] * FAN_IN + [1])


@pytest.mark.parametrize("size", [3, 4])
def test_a_dead_ranks_seat_and_report_do_not_hold_up_a_restart(size):
    store = dist.HashStore()
    for key in ("0of4/seat/1", "0of4/present"):
        store.add(key, 1)
    Tree(store, "0of4/1", 4).submit(1, Tally(['{"value": "dead"}'], [0]))

    def steps(current, rank):
        current.all_gather(lambda: None)
        return current.all_gather(lambda: rank).distinct

    # Less than rank 0 would wait for the dead rank to leave.
    assert on_threads(store, size, steps, seconds=4.5) == list(range(size))
