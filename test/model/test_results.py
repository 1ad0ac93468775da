"""Results are values: frozen, comparable, and pickled under public names."""

import dataclasses
import pickle

import pytest
from toolkit import ROOT, one_way, python, simulate, simulated

import torch_peer
from torch_peer import InvalidDeviceError, topology


@simulated
def test_the_snapshot_is_frozen_and_checks_its_arguments():
    simulate(one_way())
    machine = topology()
    assert isinstance(machine, torch_peer.Topology)
    assert {machine} == {topology()}
    for frozen in (machine, machine.devices[0], machine.link(0, 1)):
        with pytest.raises(dataclasses.FrozenInstanceError):
            frozen.name = "other"
    for bad in (3, -1, None, "xpu:0"):
        with pytest.raises(InvalidDeviceError, match="not one of this result's devices"):
            machine.link(0, bad)


@simulated
def test_results_behave_as_values():
    simulate(one_way())
    result, machine = torch_peer.verify_peer_access(), torch_peer.topology()
    assert len(result) == 6
    assert (0, 1) in result
    assert isinstance(result[0, 1], torch_peer.Verdict)
    assert result == torch_peer.verify_peer_access() != torch_peer.verify_peer_access([0, 1])
    for value in (result, machine):
        assert {pickle.loads(pickle.dumps(value))} == {value}
        assert b"_torch_peer" not in pickle.dumps(value)
    assert [row.split() for row in repr(machine).splitlines()[-3:-1]] == [
        ["0", "X", "PHB", "!PHB"],
        ["1", "!PHB", "X", "PHB"],
    ]


def test_results_pickled_by_the_first_release_still_load():
    code = f"""
        import pickle
        saved = pickle.load(open({str(ROOT / "test/fixtures/results-1554961.pickle")!r}, "rb"))
        machine, result = saved["topology"], saved["verification"]
        first, second, _ = machine.devices
        print(first.name, first.pcie.max_width, first.cpus, first.nics, second.fabric.clique_id)
        for link in machine.link(0, 1), machine.link(0, 2):
            print(link.access, link.claimed, link.kind, link.count, link.bandwidth)
        print(repr(result), result.ok, result[1, 0].status, result[1, 0].checks)
        print(pickle.loads(pickle.dumps(saved)) == saved, repr(machine).splitlines()[0])
    """
    assert python(code).splitlines() == [
        "First 16 (2, 3, 6) (('mlx5_0', 'PXB'),) 7",
        "True True nvlink 2 50.0",
        "False False pcie None None",
        "<Verification: 1 corrupt, 4 unsupported, 1 verified> False corrupt "
        "('ipc_open', 'copy_read')",
        "True <Topology of 3 cuda devices",
    ]
