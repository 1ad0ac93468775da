"""Runs a function on each rank of a gloo group. As a script, it is torchrun's worker."""

import datetime
import json
import os
import socket
import sys
from pathlib import Path

import torch.distributed as dist

from torch_peer import PeerError
from torch_peer.distributed import group_topology


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun_command(port, *options):
    """Its ranks all import torch at once, which must not starve the tests that have deadlines."""
    launcher = "nice", "-n", "5", sys.executable, "-m", "torch.distributed.run"
    return *launcher, "--master-addr=127.0.0.1", f"--master-port={port}", *options


def on_ranks(size, function, backend="gloo"):
    """Forked ranks, which start in a fraction of the time that torchrun's take."""
    from toolkit import Fork, scratch

    store_file = str(scratch() / "store")

    def rank_main(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = dist.FileStore(store_file, -1)
        limit = datetime.timedelta(seconds=60)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        result = function(rank)
        # gloo ranks fail if a peer is gone while they still connect.
        store.set(f"done/{rank}", "")
        store.wait([f"done/{other}" for other in range(size)], limit)
        return result

    return [rank.result() for rank in [Fork(rank_main, rank) for rank in range(size)]]


def agreed(size, function, **options):
    results = on_ranks(size, function, **options)
    assert results == results[:1] * size
    return results[0]


def outcome(*arguments, **options):
    """All that a call gives, as plain data."""
    try:
        peers = group_topology(*arguments, **options)
    except PeerError as error:
        return str(error)
    ranks = range(sum(map(len, peers.islands)))
    tables = {
        name: [[getattr(peers, name)(a, b) for b in ranks] for a in ranks]
        for name in ("can_access", "reason", "same_host", "same_fabric")
    }
    islands = [list(island) for island in peers.islands]
    return dict(tables, all_peers=peers.all_peers, fully=peers.fully_connected, islands=islands)


def torchrun_worker(plan, folder):
    """`plan` is a list of calls. Each gives every rank its options, or null to stay away."""
    rank = int(os.environ["RANK"])
    if os.environ.get("ONE_GPU_PER_RANK"):
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
    dist.init_process_group("gloo")
    results = []
    for call in json.loads(plan):
        results.append(call[rank] and outcome(**call[rank]))
        dist.barrier()
    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    torchrun_worker(*sys.argv[1:])
