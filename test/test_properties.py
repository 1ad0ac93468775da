"""Seeded property tests. A driver starts once in a process, so each example is forked."""

import itertools
import json
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toolkit import ROOT, between, cli, forked, link, machine, simulate, simulated

import torch_peer
from _torch_peer.evidence.cache import Cache
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.group.topology import Cell, GroupTopology, Summary, step_back
from _torch_peer.sim import machines, stand_ins

quick = settings(derandomize=True, database=None, deadline=None, max_examples=30)
thorough = settings(quick, max_examples=400)

FIXTURES = [path.read_bytes() for path in sorted(ROOT.glob("test/fixtures/*.json"))]
ORDERS = st.sampled_from(["FASTEST_FIRST", "PCI_BUS_ID"])


@st.composite
def random_machines(draw, device_type="cuda"):
    count = draw(st.integers(2, 6))
    links = []
    for a, b in itertools.combinations(range(count), 2):
        fast = "nvlink" if device_type == "cuda" else "xelink"
        kind = draw(st.sampled_from(["pcie", fast]))
        bonded = draw(st.sampled_from([None, 1, 4])) if kind == fast else None
        path = draw(st.sampled_from(["PIX", "PXB", "PHB", "NODE", "SYS"]))
        links.append(between((a, b), kind=kind, count=bonded, pcie_path=path))
        for pair in ((a, b), (b, a)):
            refusal = draw(st.sampled_from([None, "chipset", "disabled", "unsupported"]))
            access, atomics = draw(st.booleans()), draw(st.booleans())
            links.append(link(*pair, access=access, atomics=atomics, refusal=refusal))
    document = machine(count, *links, device_type=device_type)
    for device, bus in zip(document["devices"], draw(st.permutations(range(count))), strict=True):
        device.update(
            pci_address=f"0000:{bus:02x}:00.0", name=draw(st.text('aé "\\\n', max_size=5))
        )
    return document


def on(document, function, **environment):
    return forked(lambda: (simulate(document, **environment), function())[1])


@simulated
def test_we_equal_torch(cuda_torch):
    def both():
        ours = torch_peer.peer_access_matrix()
        devices = range(torch.cuda.device_count())
        theirs = [[torch.cuda.can_device_access_peer(a, b) for b in devices] for a in devices]
        assert list(map(list, ours)) == theirs

    @quick
    @given(random_machines(), ORDERS, st.data())
    def check(document, order, data):
        names = data.draw(st.sampled_from([str, lambda n: document["devices"][n]["uuid"][:9]]))
        chosen = st.lists(st.sampled_from(range(len(document["devices"]))), min_size=1, unique=True)
        mask = ",".join(map(names, data.draw(chosen)))
        on(document, both, CUDA_VISIBLE_DEVICES=mask, CUDA_DEVICE_ORDER=order)

    check()


@simulated
@pytest.mark.slow
def test_permuting_the_mask_permutes_the_answers():
    @quick
    @given(random_machines(), ORDERS, st.data())
    def check(document, order, data):
        mask = data.draw(st.permutations(range(len(document["devices"]))))
        plain = on(document, torch_peer.topology, CUDA_DEVICE_ORDER=order)
        variables = {"CUDA_DEVICE_ORDER": order, "CUDA_VISIBLE_DEVICES": ",".join(map(str, mask))}
        permuted = on(document, torch_peer.topology, **variables)
        for a, b in itertools.product(range(len(mask)), repeat=2):
            assert permuted.link(a, b) == plain.link(mask[a], mask[b])

    check()


@simulated
@pytest.mark.slow
def test_json_round_trips():
    @quick
    @given(st.sampled_from(["cuda", "xpu"]).flatmap(random_machines))
    def check(document):
        first = json.loads(on(document, lambda: cli("--format", "json")))
        assert json.loads(on(first, lambda: cli("--format", "json"))) == first
        written = machines.parse(json.dumps(document).encode()).topology
        for entry in first["links"]:
            original = written.link(entry["from"], entry["to"])
            assert all(
                entry[name] == getattr(original, name) for name in ("access", "kind", "count")
            )

    check()


@thorough
@given(st.data())
def test_islands_are_the_greedy_split_into_mutually_reachable_ranks(data):
    fabrics = data.draw(st.lists(st.sampled_from([None, "a", "a", "b"]), min_size=9, max_size=9))
    places = data.draw(st.lists(st.integers(0, 8), min_size=1, max_size=10))
    cell = st.sampled_from([Cell(True, "", "pcie"), Cell(False, "", "pcie"), Cell(False, "")])
    summaries = []
    for rank, place in enumerate(places):

        def step(key, rank=rank, place=place):
            return step_back(rank, [r for r, p in enumerate(places) if key(p) == key(place)])

        row = [None if gpu == place % 3 else data.draw(cell) for gpu in range(3)]
        on_fabric = fabrics[place] and step(fabrics.__getitem__)
        in_domain = fabrics[place] and step(lambda p: (fabrics[p], p == 8))
        host = step(lambda p: p // 3)
        summaries.append(Summary("cuda", "nvidia", host, place % 3, row, on_fabric, in_domain))
    peers = GroupTopology(summaries)

    expected = []
    for rank in range(len(places)):
        for island in expected:
            if all(
                peers.can_access(rank, peer) and peers.can_access(peer, rank) for peer in island
            ):
                island.append(rank)
                break
        else:
            expected.append([rank])
    assert list(map(list, peers.islands)) == expected
    pairs = itertools.product(range(len(places)), repeat=2)
    assert peers.all_peers == all(peers.can_access(*pair) for pair in pairs)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
    ),
    max_leaves=4,
)


@st.composite
def mutations(draw, original):
    """The file with some bytes replaced, or with one JSON value replaced or removed."""
    if draw(st.booleans()):
        start = draw(st.integers(0, len(original)))
        return (
            original[:start]
            + draw(st.binary(max_size=4))
            + original[start + draw(st.integers(0, 9)) :]
        )
    document = node = json.loads(original)
    while True:
        key = draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not isinstance(node[key], (dict, list)) or not node[key] or draw(st.integers(0, 3)) == 3:
            break
        node = node[key]
    node[key] = draw(JSON_VALUES)
    if draw(st.integers(0, 3)) == 3:
        del node[key]
    return json.dumps(document).encode()


@thorough
@given(st.sampled_from(FIXTURES).flatmap(mutations))
def test_a_mutated_machine_file_loads_or_is_explained(data):
    try:
        loaded = machines.parse(data)
    except torch_peer.PeerError as error:
        assert str(error)
    else:
        with tempfile.TemporaryDirectory() as folder:
            assert stand_ins.write_machine(Path(folder), loaded)


def test_a_mutated_cache_file_is_a_miss_or_unchanged(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_PEER_CACHE_DIR", str(tmp_path))
    verdicts = [
        (("a", "b"), Outcome(Cause.WRONG_BYTES, "why", ("ipc_open",), "", 1.5)),
        (("b", "a"), Outcome(Cause.PASSED)),
    ]
    cache = Cache("0" * 32)
    cache.write(verdicts)
    (file,) = tmp_path.iterdir()
    assert cache.read() == verdicts

    @thorough
    @given(mutations(file.read_bytes()))
    def check(data):
        file.write_bytes(data)
        assert cache.read() in ([], verdicts)

    check()
