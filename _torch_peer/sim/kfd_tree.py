"""Writes the topology that AMD's kernel driver shows, fully enough for the real HIP to start on."""

from collections.abc import Mapping
from pathlib import Path

from _torch_peer.describe.machine_file import Machine
from _torch_peer.drivers.vendors.amd import kfd
from _torch_peer.model.topology import Device, Link, islands
from _torch_peer.sim import rates

_CPU = {
    "cpu_cores_count": 1,
    "simd_count": 0,
    "cpu_core_id_base": 0,
    "max_engine_clk_ccompute": 2000,
}
# Every simulated GPU is a gfx942.
_GPU = {
    "cpu_cores_count": 0,
    "simd_count": 152,
    "max_waves_per_simd": 8,
    "lds_size_in_kb": 64,
    "num_gws": 64,
    "wave_front_size": 64,
    "array_count": 4,
    "simd_arrays_per_engine": 1,
    "cu_per_simd_array": 10,
    "simd_per_cu": 4,
    "max_slots_scratch_cu": 32,
    "gfx_target_version": 90402,
    "vendor_id": 0x1002,
    "device_id": 0x74A1,
    "num_sdma_engines": 2,
    "num_sdma_queues_per_engine": 8,
    "num_cp_queues": 24,
    "max_engine_clk_fcompute": 2100,
    "fw_version": 177,
    "capability": 2893521536,
    "sdma_fw_version": 24,
    "num_xcc": 1,
}


def write(root: Path, machine: Machine) -> None:
    """Node 0 is the CPU, and device n is node n + 1."""
    topology, speeds = machine.topology, rates.speeds(machine)
    _put(root / "generation_id", "1\n")
    _put(root / "system_properties", {"platform_oem": 0, "platform_id": 0, "platform_rev": 0})
    indices = range(len(topology.devices))
    _node(root, 0, _CPU, [_edge(0, index + 1, kfd.PCIE, 20) for index in indices], [])
    hives = islands(indices, lambda a, b: topology.link(a, b).kind in ("xgmi", "same_card"))
    hive_of = {member: hive[0] + 1 for hive in hives if len(hive) > 1 for member in hive}
    for device in topology.devices:
        number = device.index + 1
        if "hidden" in topology.traits(device.index):  # as under a cgroup, its files cannot be read
            (root / f"nodes/{number}").mkdir()
            continue
        edges = [
            _link(number, peer + 1, link, speeds[device.index, peer].bandwidth)
            for peer, link in topology.links_from(device.index).items()
            if peer != device.index
        ]
        in_hive = [edge for edge in edges if edge and edge["type"] == kfd.XGMI]
        outside = [edge for edge in edges if edge and edge["type"] != kfd.XGMI]
        properties = _GPU | _identity(device) | {"hive_id": hive_of.get(device.index, 0)}
        _node(root, number, properties, [_edge(number, 0, kfd.PCIE, 20), *in_hive], outside)


def _identity(device: Device) -> dict[str, int]:
    domain, bus, rest = (device.pci_address or "").split(":")
    slot, function = rest.split(".")
    return {
        "domain": int(domain, 16),
        "location_id": int(bus, 16) << 8 | int(slot, 16) << 3 | int(function),
        "unique_id": int(device.uuid[4:], 16) if device.uuid else 0,
        "drm_render_minor": 128 + device.index,
        "simd_id_base": 2**31 + 256 * device.index,
    }


def _link(node: int, peer: int, link: Link, gigabytes: float) -> dict[str, int] | None:
    if link.kind == "pcie" and not link.access and link.refusal != "no_dma":
        return None
    kind, weight = {
        "same_card": (kfd.XGMI, 13),
        "xgmi": (kfd.XGMI, kfd.ONE_HOP if link.count else 41),
        "pcie": (kfd.PCIE, 40),
    }.get(link.kind, (0, 40))
    flags = kfd.FLAGS_VALID | kfd.NO_PEER_DMA * (not link.access)
    flags |= (kfd.NO_32_BIT_ATOMICS | kfd.NO_64_BIT_ATOMICS) * (not link.atomics)
    each = round(gigabytes * 1000 / (link.count or 1)) if link.kind == "xgmi" else 0
    bandwidth = {"min_bandwidth": each, "max_bandwidth": each * (link.count or 1)}
    return _edge(node, peer, kind, weight) | bandwidth | {"flags": flags}


def _edge(node: int, peer: int, kind: int, weight: int) -> dict[str, int]:
    return {"type": kind, "node_from": node, "node_to": peer, "weight": weight, "flags": 1}


def _node(
    root: Path,
    number: int,
    properties: Mapping[str, int],
    io_links: list[dict[str, int]],
    p2p_links: list[dict[str, int]],
) -> None:
    folder, is_gpu = root / f"nodes/{number}", number > 0
    counts = {"mem_banks_count": 1, "caches_count": int(is_gpu)}
    for kind, edges in ("io_links", io_links), ("p2p_links", p2p_links):
        counts[f"{kind}_count"] = len(edges)
        (folder / kind).mkdir(parents=True)
        for position, edge in enumerate(edges):
            _put(folder / f"{kind}/{position}/properties", edge)
    _put(folder / "properties", {**properties, **counts})
    _put(folder / "gpu_id", f"{1000 + number if is_gpu else 0}\n")
    _put(folder / "name", "ip discovery\n" if is_gpu else "\n")
    bank = {"heap_type": int(is_gpu), "size_in_bytes": 16 << 30, "width": 4096, "mem_clk_max": 1600}
    _put(folder / "mem_banks/0/properties", bank)
    if is_gpu:
        cache = {"processor_id_low": properties["simd_id_base"], "level": 1, "size": 16, "type": 9}
        _put(folder / "caches/0/properties", cache | {"cache_line_size": 64})


def _put(path: Path, content: str | Mapping[str, int]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str):
        content = "".join(f"{name} {value}\n" for name, value in content.items())
    path.write_text(content)
