"""AMD's wiring, as the kernel driver shows it in sysfs. Reading it starts nothing."""

import functools
import os
import re
from typing import NamedTuple

from _torch_peer.drivers import sysfs

NODES = "/sys/class/kfd/kfd/topology/nodes"

PCIE, XGMI = 2, 11
FLAGS_VALID, NO_32_BIT_ATOMICS, NO_64_BIT_ATOMICS, NO_PEER_DMA = 1, 4, 8, 16
#: The weight of one XGMI hop between whole cards.
ONE_HOP = 15


class Edge(NamedTuple):
    """One direction of a link."""

    type: int
    #: Zero where the kernel does not vouch for them.
    flags: int
    #: Bonded links, known only for a direct XGMI link between whole cards.
    links: int | None
    #: GB/s one way, where the kernel knows it.
    bandwidth: float | None


class Node:
    """A GPU, or a partition of one."""

    def __init__(self, number: int, properties: dict[str, int]) -> None:
        self.number = number
        self.render_node = f"/dev/dri/renderD{properties.get('drm_render_minor')}"
        self.hive = properties.get("hive_id", 0)
        self.uuid = f"GPU-{properties.get('unique_id', 0):016x}"
        domain, place = properties.get("domain", 0), properties.get("location_id", 0)
        self.pci_address = f"{domain:04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.{place & 7}"

    @functools.cached_property
    def edges(self) -> dict[int, Edge]:
        """By the number of the node that they lead to."""
        folders = (f"{NODES}/{self.number}/{kind}" for kind in ("p2p_links", "io_links"))
        links = (link for folder in folders for link in sysfs.numbered_tables(folder).values())
        return {link.get("node_to", -1): _edge(link) for link in links}


def _edge(link: dict[str, int]) -> Edge:
    flags, least = link.get("flags", 0), link.get("min_bandwidth", 0)
    is_direct = link.get("type") == XGMI and link.get("weight") == ONE_HOP and least > 0
    count = link.get("max_bandwidth", 0) // least if is_direct else 0
    bandwidth = link.get("max_bandwidth", 0) / 1000
    return Edge(
        link.get("type", 0), flags if flags & FLAGS_VALID else 0, count or None, bandwidth or None
    )


def gpus() -> list[Node]:
    """In HIP's order, without those that this process may not open. No mask applies here."""
    tables = sysfs.numbered_tables(NODES).items()
    nodes = (Node(number, table) for number, table in tables if table.get("simd_count"))
    return [node for node in nodes if os.access(node.render_node, os.R_OK | os.W_OK)]


def gpus_under_rocr_mask() -> list[Node]:
    """What HIP_VISIBLE_DEVICES and CUDA_VISIBLE_DEVICES index."""
    nodes, mask = gpus(), os.environ.get("ROCR_VISIBLE_DEVICES")
    if mask is None:
        return nodes
    chosen: list[Node] = []
    for entry in (entry.strip().lower() for entry in mask.split(",")):
        by_uuid = len(entry) > 4 and [n for n in nodes if n.uuid.lower().startswith(entry)]
        matches = by_uuid or (nodes[int(entry) :][:1] if re.fullmatch(r"\+?[0-9]+", entry) else [])
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen
