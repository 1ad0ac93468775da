"""NCCL and cuda.core on the simulator. Both sides read the same stand-ins, so these check our
reading of NVIDIA's calls and of sysfs, and not the hardware."""

import itertools
import json
import os
import sys

import nccl_graph
import pytest
from toolkit import (
    SHIPPED_CUDA,
    between,
    cli,
    healthy,
    python,
    run,
    scratch,
    shipped,
    simulate,
    simulated,
    with_fields,
)

import torch_peer

pytestmark = [simulated, pytest.mark.slow]


def by_nccl(library, **settings):
    addresses = [device.pci_address for device in torch_peer.topology().devices]
    command = sys.executable, nccl_graph.__file__, library, *addresses
    return json.loads(run(*command, cwd=scratch(), env={**os.environ, **settings}).stdout)


def hops(library, setting=""):
    """The pairs over which NCCL would use peer access, under variables such as "A=1 B=0"."""
    variables = dict(word.split("=") for word in setting.split())
    used = set()
    for *_, route in by_nccl(library, **variables)["pairs"]:
        used.update(itertools.pairwise(route or ()))
    return used


def advised_setting():
    return json.loads(cli("check", "--format", "json", status=1))["nccl_setting"]


@pytest.mark.parametrize("name", SHIPPED_CUDA)
def test_nccl_finds_our_links_and_nic_paths(nccl_library, name):
    simulate(name)
    machine = torch_peer.topology()
    theirs = by_nccl(nccl_library, NCCL_P2P_LEVEL="SYS")
    ours = [[a, b, link.access, link.count] for (a, b), link in machine.links().items()]
    assert [pair[:4] for pair in theirs["pairs"]] == ours

    ours = {}
    for device in machine.devices:
        ours |= {(nic, device.index): path for nic, path in device.nics}
    assert ours or name not in ("dgx1-v100", "hgx-h100", "pcie-8gpu")
    for (a, b), link in machine.links().items():
        if link.access:
            in_one_node = machine.devices[a].numa_node == machine.devices[b].numa_node
            path = "NODE" if link.pcie_path == "SYS" and in_one_node else link.pcie_path
            ours[str(a), b] = path if link.kind == "pcie" else "NVL"
    # To NCCL, all that lies within one NUMA node of sysfs is at most PHB.
    found = {(start, end): theirs["paths"][start][end] for start, end in ours}
    assert found == {ends: path.replace("NODE", "PHB") for ends, path in ours.items()}


@pytest.mark.parametrize(
    ("name", "pair", "setting", "kept"),
    [
        ("pcie-8gpu", (0, 2), "NCCL_P2P_LEVEL=PIX", 8),
        ("pcie-8gpu", (0, 1), "NCCL_P2P_DISABLE=1", 0),
        ("dgx1-v100", (0, 3), "NCCL_P2P_DISABLE=1", 0),
        ("hgx-h100", (2, 3), "NCCL_P2P_DISABLE=1 NCCL_NVLS_ENABLE=0", 0),
        ("bridged", (0, 1), "NCCL_P2P_LEVEL=NVL", 2),
    ],
)
def test_the_setting_that_we_advise_keeps_nccl_off_the_fault(
    nccl_library, name, pair, setting, kept
):
    fault = between(pair, fault="corrupt")
    if name == "bridged":
        simulate(shipped("pcie-8gpu", between((2, 3), kind="nvlink", count=4), fault))
    else:
        simulate(shipped(name, fault))
    setting += " NCCL_WIN_ENABLE=0"
    assert advised_setting() == setting

    assert pair in hops(nccl_library, "NCCL_P2P_LEVEL=SYS")
    used = hops(nccl_library, setting)
    assert used.isdisjoint([pair, pair[::-1]])
    assert len(used) == kept


def test_our_setting_turns_on_no_peer_access_that_nccl_avoids(nccl_library):
    paths = [
        between(range(4), pcie_path="SYS"),
        between(range(3), pcie_path="NODE"),
        between((0, 1), pcie_path="PIX"),
    ]
    nodes = {index: {"numa_node": index // 3} for index in range(4)}
    simulate(with_fields(healthy(4, *paths, between((0, 3), fault="corrupt")), nodes))
    by_default = hops(nccl_library)
    assert by_default == {(0, 1), (1, 0)}
    assert hops(nccl_library, "NCCL_P2P_LEVEL=PHB") > by_default
    assert hops(nccl_library, advised_setting()) == by_default


@pytest.mark.parametrize("name", ["dgx1-v100", "pcie-8gpu", "rtx4090", "one way"])
def test_cuda_core_gives_our_answers(cuda_core, name):
    one_way = shipped("gb200", {"from": 1, "to": 2, "access": False})
    simulate(one_way if name == "one way" else name, CUDA_VISIBLE_DEVICES="3,1,2,0")
    code = """
        import json
        from cuda.core import Device
        gpus = Device.get_all_devices()
        pairs = [a.can_access_peer(b) for a in gpus for b in gpus if a is not b]
        print(json.dumps([[gpu.uuid for gpu in gpus], pairs]))
    """
    uuids, answers = json.loads(python(code, PYTHONPATH=str(cuda_core)))
    assert [f"GPU-{uuid}" for uuid in uuids] == [d.uuid for d in torch_peer.topology().devices]
    pairs = itertools.permutations(range(4), 2)
    assert answers == [torch_peer.can_device_access_peer(a, b) for a, b in pairs]
