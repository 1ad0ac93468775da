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
    """A port of the loopback interface that nobody listens on."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun_command(port, *options):
    """The command line of torchrun on loopback, up to the script."""
    # Its ranks all import torch at once, which must not starve the tests that have deadlines.
    launcher = "nice", "-n", "5", sys.executable, "-m", "torch.distributed.run"
    return *launcher, "--master-addr=127.0.0.1", f"--master-port={port}", *options


def on_ranks(size, function, backend="gloo"):
    """Each rank's `function(rank)`. The ranks are forked, which is much faster than torchrun."""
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

    processes = [Fork(rank_main, rank) for rank in range(size)]
    return [process.result() for process in processes]


def agreed(size, function, **options):
    """What `function(rank)` returns, which must be the same on every rank."""
    results = on_ranks(size, function, **options)
    assert results == results[:1] * size
    return results[0]


def outcome(*arguments, **options):
    """All that a call of group_topology gives, as plain data, or else its error's message."""
    try:
        peers = group_topology(*arguments, **options)
    except PeerError as error:
        return str(error)
    ranks = range(peers.size)

    def table(ask):
        rows = []
        for rank in ranks:
            rows.append([ask(rank, peer) for peer in ranks])
        return rows

    return {
        "can_access": table(peers.can_access),
        "reason": table(peers.reason),
        "same_host": table(peers.same_host),
        "same_fabric": table(peers.same_fabric),
        "all_peers": peers.all_peers,
        "fully": peers.fully_connected,
        "islands": [list(island) for island in peers.islands],
    }


def torchrun_worker(plan, folder):
    """Makes the calls in `plan`, each of which gives a rank its options, or null to stay away."""
    rank = int(os.environ["RANK"])
    if os.environ.get("ONE_GPU_PER_RANK"):
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
    dist.init_process_group("gloo")
    results = []
    for call in json.loads(plan):
        options = call[rank]
        results.append(None if options is None else outcome(**options))
        dist.barrier()
    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    torchrun_worker(*sys.argv[1:])
