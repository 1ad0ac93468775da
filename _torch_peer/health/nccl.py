"""NCCL's own settings for peer access, which need no root."""

import os
import re
from collections.abc import Collection, Iterator

from ..arguments import Pair
from ..model import Topology
from ..vendor import Vendor
from ..vendors import FAST_LINKS
from .findings import NodeFinding

LEVEL, DISABLE = "NCCL_P2P_LEVEL", "NCCL_P2P_DISABLE"
#: What strtol reads as 1, and as 0.
_ONE, _ZERO = r"\s*\+?(0*1(?![0-9])|0+1[89]|0[xX]0*1(?![0-9a-fA-F]))", r"\s*0*\s*"


def setting(
    vendor: Vendor, topology: Topology, faulty: Collection[Pair], good: Collection[Pair]
) -> str | None:
    """What keeps NCCL off the faulty pairs, and on as many good ones as a level can."""
    if not faulty or not vendor.nccl_levels:
        return None
    links = topology._peer_links()
    limit = min(_level(vendor, topology, pair) for pair in faulty)
    kept = [level for pair in good if 0 < (level := _level(vendor, topology, pair)) < limit]
    if kept:
        return f"{LEVEL}={vendor.nccl_levels[max(kept)]}"
    # Reductions within a switch take no notice of the level.
    fast = (FAST_LINKS.get(links[pair].kind) for pair in faulty)
    return f"{DISABLE}=1" + " NCCL_NVLS_ENABLE=0" * any(link and link.hub for link in fast)


def _level(vendor: Vendor, topology: Topology, pair: Pair) -> int:
    """The lowest at which NCCL might use a link."""
    link = topology._rows[pair[0]][pair[1]]
    if link.kind != "pcie":
        return int(link.kind in FAST_LINKS)
    # To NCCL, all that lies within one NUMA node of sysfs is at most PHB.
    is_one_node = len({topology.devices[end].numa_node for end in pair}) == 1
    is_phb = link.pcie_path == "NODE" or (link.pcie_path == "SYS" and is_one_node)
    return vendor.nccl_levels.index("PHB" if is_phb else link.pcie_path or "PIX")


def ignored_settings(vendor: Vendor) -> Iterator[NodeFinding]:
    if not vendor.nccl_levels:
        return
    level, disable = os.environ.get(LEVEL), os.environ.get(DISABLE, "")
    code, is_disabled = "nccl_setting_ignored", re.match(_ONE, disable)
    if not is_disabled and not re.fullmatch(_ZERO, disable):
        evidence = f"NCCL ignores {DISABLE}={disable!r}, and keeps peer access on"
        yield NodeFinding(code, evidence, f"set {DISABLE}=1, or unset it")
    if level and is_disabled:
        evidence = f"NCCL ignores {LEVEL}={level!r}, as {DISABLE} is 1"
        yield NodeFinding(code, evidence, "unset one of them")
    elif level and level not in vendor.nccl_levels and not re.match("[0-9]", level):
        evidence = f"NCCL ignores {LEVEL}={level!r}, and uses its default"
        yield NodeFinding(code, evidence, f"use one of {', '.join(vendor.nccl_levels)}")
