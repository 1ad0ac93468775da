"""group_topology under real torchrun, with gloo on loopback."""

import json
import os
import subprocess

import pytest
import ranks
from toolkit import events, scratch, shipped, simulate, simulated

pytestmark = [simulated, pytest.mark.slow]


def torchrun(hosts, per_host, plan):
    """Each call's result, checked to be the same on every rank that took part."""
    folder = scratch()
    port = ranks.free_port()
    nodes = []
    for number, (machine, environment) in enumerate(hosts):
        simulate(machine, TORCH_PEER_HOST_ID=f"host-{number}", **environment)
        launcher = ranks.torchrun_command(
            port, f"--nnodes={len(hosts)}", f"--node-rank={number}", f"--nproc-per-node={per_host}"
        )
        command = [*launcher, ranks.__file__, json.dumps(plan), folder]
        nodes.append(subprocess.Popen(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}))
    assert [node.wait() for node in nodes] == [0] * len(hosts)

    by_rank = [json.loads(path.read_text()) for path in sorted(folder.iterdir())]
    assert len(by_rank) == len(hosts) * per_host
    agreed = []
    for call in zip(*by_rank, strict=True):
        results = [result for result in call if result is not None]
        assert results == results[:1] * len(results)
        agreed.append(results[0])
    return agreed


def test_eight_ranks_then_a_failing_rank_then_a_missing_rank_then_all_again():
    healthy = [{"device": rank} for rank in range(8)]
    failing = [{"device": 99 if rank == 5 else rank} for rank in range(8)]
    missing = [None if rank == 3 else {"device": rank, "timeout": 3} for rank in range(8)]
    first, failure, timeout, last = torchrun(
        [("dgx1-v100", {})], 8, [healthy, failing, missing, healthy]
    )
    assert first["islands"] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert first == last
    assert first["all_peers"] is False
    assert first["fully"] is False
    assert first["can_access"][0] == [True] * 5 + [False] * 3
    assert "only PCIe joins them" in first["reason"][0][5]
    assert "failed on rank 5: InvalidDeviceError: cuda device index 99" in failure
    assert timeout == "group_topology timed out after 3 s waiting for rank 3"


@pytest.mark.parametrize(("name", "shared"), [("gb200", True), ("hgx-h100", False)])
def test_two_hosts_of_four(name, shared):
    (result,) = torchrun([(name, {})] * 2, 4, [[{"device": rank % 4} for rank in range(8)]])
    assert result["same_host"][0] == [True] * 4 + [False] * 4
    assert result["same_fabric"][0] == [shared] * 8
    assert result["can_access"][0] == [True] * 4 + [shared] * 4
    assert result["islands"] == ([list(range(8))] if shared else [[0, 1, 2, 3], [4, 5, 6, 7]])
    assert result["all_peers"] == shared
    assert result["fully"] == shared


def test_one_gpu_per_rank_with_one_probe_for_the_host():
    machine = shipped("gb200", {"from": 2, "to": 1, "fault": "dropped_writes"})
    plan = [[{"device": 0}] * 3, [{"device": 0, "verify": True}] * 3]
    claimed, tested = torchrun([(machine, {"ONE_GPU_PER_RANK": "1"})], 3, plan)
    assert claimed["fully"]
    assert "CUDA_VISIBLE_DEVICES hides" in claimed["reason"][0][1]
    assert tested["can_access"] == [[True] * 3, [True] * 3, [True, False, True]]
    assert "corrupt" in tested["reason"][2][1]
    assert tested["islands"] == [[0, 1], [2]]
    assert len(events("ipc_opened")) == 6
