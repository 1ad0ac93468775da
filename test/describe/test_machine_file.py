import dataclasses
import json

import pytest
from toolkit import ROOT, as_cpu_build, between, changed, events, healthy, link, simulate, simulated

import torch_peer
from _torch_peer import _C
from _torch_peer.describe import machine_file
from _torch_peer.drivers import vendors
from _torch_peer.sim import machines
from torch_peer import PeerError

VERSION_1 = ROOT / "test/fixtures/machine-v1.json"


def test_every_format_version_has_a_fixture():
    names = sorted(path.name for path in VERSION_1.parent.glob("machine-v?.json"))
    assert names == [f"machine-v{n + 1}.json" for n in range(machine_file.VERSION)]


@simulated
def test_version_1_opens_whole():
    simulate(json.loads(VERSION_1.read_bytes()))
    with pytest.raises(PeerError, match="CUDA_ERROR_UNKNOWN"):
        torch_peer.can_device_access_peer(1, 0)
    machine = torch_peer.topology()
    first, second, third = machine.devices
    assert (first.name, first.uuid[-3:], first.fabric.clique_id) == ("Première", "00a", 7)
    assert (second.pci_address, second.fabric, third.name) == ("0009:0a:00.0", None, "Third")
    forth, back = machine.link(0, 1), machine.link(1, 0)
    assert (forth.kind, forth.count, forth.pcie_path) == ("nvlink", 2, "PIX")
    assert (forth.atomics, back.atomics) == (True, False)
    assert machine.link(2, 0).access
    assert "chipset" in machine.link(0, 2).reason
    result = torch_peer.verify_peer_access()
    assert (result[0, 1].status, result[2, 0].status) == ("corrupt", "inconclusive")
    assert _C.driver_identity("nvidia").startswith("12080")
    assert events("cuInit")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_a_file_as_an_editor_saves_it(encoding, newline):
    text = "\n" + VERSION_1.read_text("utf-8").replace("  ", "\t") + " \n"
    saved = text.replace("\n", newline).encode(encoding)
    assert machines.parse(saved) == machines.load(str(VERSION_1))


def with_device(**fields):
    document = healthy(2)
    document["devices"][1].update(fields)
    return document


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"format": 1,\n}', "not valid JSON.*line [12]"),
        ('{"é": 1}'.encode("cp1252"), "byte 2 is not text: save it as UTF-8"),
        (b"[" * 10**6, "nested too deeply"),
        (b'{"format": 1, "format": 2}', "'format' appears twice"),
        ([], 'format must be "torch_peer.machine"'),
        ({**healthy(2), "version": 3, "new": 1}, "version is 3.*reads up to 2: upgrade"),
        ({"format": "torch_peer.machine"}, "version is missing: a new file has 2"),
        ({**healthy(2), "version": "1"}, 'version must be a whole number.*not "1"'),
        ({**healthy(2), "device_type": "npu:0"}, "device_type must be the name of a device type"),
        (
            {**healthy(2), "vendor": "intel", "device_type": "cuda"},
            "device_type must be xpu for intel",
        ),
        ({**healthy(2), "vendor": "acme"}, "vendor must be one of nvidia, amd, intel"),
        (b"[" + b"[]," * 10**7 + b"0]", "limit of 1000000 values"),
        (changed(healthy(2), calls=[{"function": "cuInnit"}]), "did you mean 'cuInit'"),
        (changed(healthy(2), calls=[{"function": "cuX*"}]), "which the simulator lacks"),
        ({**healthy(2), "link": []}, "'link' is not a field: did you mean 'links'"),
        ({**healthy(2), "devices": [{}]}, r"devices\[0\].name is missing"),
        ({**healthy(2), "devices": [{"name": ""}] * 129}, "129 entries, and the limit is 128"),
        (with_device(uuid="GPU-1"), r"devices\[1\].uuid must be a UUID"),
        (with_device(uuid=healthy(1)["devices"][0]["uuid"]), r"uuid repeats that of devices\[0\]"),
        (with_device(pci_address="0000:c8:00.0"), "pci_address repeats"),
        (with_device(cpus="0-"), r"devices\[1\].cpus must be a list of CPUs"),
        (with_device(nics={"../x": "PIX"}), r"nics\[0\] must be the name of a NIC"),
        (with_device(nics={"a": "NV1"}), r"nics\['a'\] must be one of PIX"),
        (with_device(pcie={"width": 16, "max_width": 8}), "width is 16, which is above"),
        (healthy(2, link(0, 1, rate=0)), "rate must be a number from 0.001"),
        (with_device(name="a\0b"), r"devices\[1\].name must be text"),
        (with_device(traits=["slow"]), r"traits\[0\] must be one of acs, busy"),
        (
            healthy(2, link(0, 1, access="yes")),
            r'links\[2\].access must be true or false, not "yes"',
        ),
        (healthy(2, link(0, 2)), r"links\[2\] names device 2, and there are only 2"),
        (healthy(2, link(1, 1)), "names one device twice"),
        (healthy(2, {"from": 0}), "needs either 'from' and 'to', or 'between'"),
        (healthy(2, link(0, 1, count=True)), "count must be a whole number"),
        (healthy(2, link(0, 1, kind="nvlink")), "same kind as the link back"),
        (healthy(2, between((0, 1), kind="xelink")), "which nvidia lacks"),
        (healthy(2, between((0, 1), kind="nvswitch")), "needs a count"),
        (healthy(3, between(range(3), kind="nvlink", count=19)), "NVLinks above 36"),
        (changed(healthy(2), calls=[{"function": "cuInit", "device": 5}]), r"calls\[0\] names"),
        (healthy(128, *[between(range(128))] * 12), "more than the limit of 200000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_names_the_field_or_the_limit(document, message):
    with pytest.raises(PeerError, match=message):
        machines.parse(document if isinstance(document, bytes) else json.dumps(document).encode())


def test_an_endless_file_names_the_limit():
    with pytest.raises(PeerError, match="/dev/zero: .*limit of 32 MiB"):
        machines.load("/dev/zero")


@simulated
def test_version_2_opens_whole():
    data = VERSION_1.with_name("machine-v2.json").read_bytes()
    simulate(json.loads(data))
    assert machines.parse(data).simulation == {"imex_domain": 3, "no_libnl": True}
    traits = tuple(map(torch_peer.topology().traits, range(4)))
    assert traits == ((), ("fabric_pending",), ("lost",), ())
    result = torch_peer.verify_peer_access()
    assert [result[0, peer].status for peer in (1, 2, 3)] == ["failed", "failed", "inconclusive"]
    assert "IOMMU translates" in result[0, 1].reason
    assert "ACS redirects" in result[0, 1].reason


@simulated
def test_version_2_opens_whole_for_amd():
    as_cpu_build()
    simulate(json.loads(VERSION_1.with_name("machine-v2-amd.json").read_bytes()))
    machine = torch_peer.topology()
    assert [device.uuid for device in machine.devices] == ["GPU-0123456789abcdef"] * 2 + [None] * 2
    row = [machine.link(0, peer) for peer in (1, 2, 3)]
    assert [link.kind for link in row] == ["same_card", "xgmi", "pcie"]
    assert [link.count for link in row] == [None, 2, None]
    assert "lists no link" in row[2].reason
    assert "without peer DMA" in machine.link(3, 0).reason


@simulated
def test_version_2_opens_whole_with_places_and_speeds():
    data = VERSION_1.with_name("machine-v2-node.json").read_bytes()
    loaded = machines.parse(data)
    assert machines.parse(machine_file.dump(loaded).encode()) == loaded
    assert loaded.masks
    simulate(json.loads(data))
    machine, speeds = torch_peer.topology(), torch_peer.measure_links()
    first, second = machine.devices
    assert (first.numa_node, first.cpus, first.nics) == (1, (2, 3, 6), (("mlx5_0", "PXB"),))
    assert dataclasses.astuple(first.pcie) == (1, 8, 5, 16)
    assert second.numa_node is None
    assert machine.traits(1) == ("fabric_degraded",)
    assert machine.link(0, 1).bandwidth == 40
    assert (speeds[0, 1].bandwidth, speeds[0, 1].latency) == pytest.approx((36.4, 1.5), rel=0.02)
    assert "4 MiB" in speeds[0, 1].reason
    assert "arrived wrong" in speeds[1, 0].reason


@pytest.mark.parametrize(
    ("device_type", "vendor"), [("cuda", "nvidia"), ("xpu", "intel"), ("npu", None)]
)
def test_version_1_names_its_vendor_by_the_device_type(device_type, vendor):
    document = healthy(2, device_type="cuda" if vendor == "nvidia" else "xpu")
    document.update(version=1, device_type=device_type)
    document.pop("vendor", None)
    loaded = machines.parse(json.dumps(document).encode())
    assert loaded.vendor is vendors.BY_NAME.get(vendor)
    assert machines.parse(machine_file.dump(loaded).encode()) == loaded


def test_the_largest_real_dump_is_within_the_limits():
    largest = machines.parse(json.dumps(healthy(128)).encode())
    checks = ("ipc_open", "copy_read", "copy_write", "kernel_read", "kernel_write")
    verdict = torch_peer.Verdict("corrupt", "a long reason, " * 25, checks)
    verdicts = dict.fromkeys(largest.topology.links(), verdict)
    text = machine_file.dump(dataclasses.replace(largest, verdicts=verdicts))
    assert machines.parse(text.encode("utf-16")) == largest
