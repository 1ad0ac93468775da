"""What holds for the topology of any machine, and for any file that claims to describe one."""

import itertools
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import ORDERS, mutations, on_machine, quick, random_machines, thorough
from toolkit import ROOT, cli, simulated

import torch_peer
from _torch_peer.sim import machines, stand_ins

FIXTURES = [path.read_bytes() for path in sorted(ROOT.glob("test/fixtures/*.json"))]


@simulated
@pytest.mark.slow
def test_permuting_the_mask_permutes_the_answers():
    @quick
    @given(random_machines(), ORDERS, st.data())
    def check(document, order, data):
        mask = data.draw(st.permutations(range(len(document["devices"]))))
        plain = on_machine(document, torch_peer.topology, CUDA_DEVICE_ORDER=order)
        variables = {"CUDA_DEVICE_ORDER": order, "CUDA_VISIBLE_DEVICES": ",".join(map(str, mask))}
        permuted = on_machine(document, torch_peer.topology, **variables)
        for a, b in itertools.product(range(len(mask)), repeat=2):
            assert permuted.link(a, b) == plain.link(mask[a], mask[b])

    check()


@simulated
@pytest.mark.slow
def test_json_round_trips():
    @quick
    @given(st.sampled_from(["cuda", "xpu"]).flatmap(random_machines))
    def check(document):
        first = json.loads(on_machine(document, lambda: cli("--format", "json")))
        assert json.loads(on_machine(first, lambda: cli("--format", "json"))) == first
        written = machines.parse(json.dumps(document).encode()).topology
        for entry in first["links"]:
            original = written.link(entry["from"], entry["to"])
            assert entry["access"] == original.access
            assert entry["kind"] == original.kind
            assert entry["count"] == original.count

    check()


@thorough
@given(st.sampled_from(FIXTURES).flatmap(mutations))
@pytest.mark.slow
def test_a_mutated_machine_file_loads_or_is_explained(data):
    try:
        loaded = machines.parse(data)
    except torch_peer.PeerError as error:
        assert str(error)
    else:
        with tempfile.TemporaryDirectory() as folder:
            assert stand_ins.write_machine(Path(folder), loaded)
