"""rocm-smi --showtopo and amd-smi topology. Each prints a table for each fact."""

import re
from collections.abc import Sequence
from typing import Any

from _torch_peer.drivers.vendors.amd import kfd
from _torch_peer.errors import MachineFileError
from _torch_peer.sim.pasted.grids import Grid, the_same
from _torch_peer.sim.pasted.reading import Reading
from _torch_peer.sim.pasted.text import Line
from _torch_peer.support.arguments import Pair

_TITLES = re.compile(r"(?i)\b([a-z][a-z -]{1,30}?)(?: between two GPUs| TABLE:)|= (Bandwidth) =")
#: For each table that is read: the end of its title, its cells, and its diagonal.
_TABLES = {
    "link": ("link type", r"SELF|XGMI|PCIE|UNKNOWN|N/A|XXXX|0", r"SELF|0"),
    "access": ("access(ibility)?", r"ENABLED|DISABLED|True|False|N/A|0", None),
    "dma": ("dma", r"SELF|T|F|N/A", None),
    "atomics": ("atomics", r"SELF|64,32|64|32|N/A", None),
    "weight": ("weight", r"\d{1,9}|N/A", None),
    "hops": ("hops", r"\d{1,9}|N/A", None),
    "bandwidth": ("bw|bandwidth", r"\d{1,9}-\d{1,9}|N/A|0", None),
}
_SAME_WORDS = {"ENABLED": "True", "DISABLED": "False"}


def read(grids: Sequence[Grid], lines: Sequence[Line]) -> Reading | None:
    found = [(kind, grid) for grid in grids if (kind := _kind_of(grid))]
    if not found:
        return None
    tables = {kind: _cells(kind, [g for k, g in found if k == kind]) for kind, _ in found}
    first = found[0][1]
    if "link" not in tables:
        raise MachineFileError(f"line {first.header.number}: the table of link types is missing")
    for _, grid in found:
        if len(grid.labels) != len(first.labels):
            lines_named = f"lines {first.header.number} and {grid.header.number}"
            raise MachineFileError(f"the tables at {lines_named} have different numbers of GPUs")
    addresses = next((g.labels for _, g in found if ":" in g.labels[0]), None)
    devices: list[dict[str, Any]] = [{} for _ in first.labels]
    for device, address in zip(devices, addresses or (), strict=False):
        device["pci_address"] = address
    reading = Reading("amd", devices, {})
    for a, b in tables["link"]:
        is_one_card = addresses and addresses[a][:-1] == addresses[b][:-1]
        facts = {kind: cells[min(a, b), max(a, b)] for kind, cells in tables.items()}
        reading.links[a, b] = {"kind": "same_card"} if is_one_card else _link(facts)
    if "bandwidth" not in tables and any(link.get("count") for link in reading.links.values()):
        reading.notes.append("each direct XGMI link is assumed to be a single one")
    if "access" in tables:
        for pair, cell in tables["access"].items():
            reading.links[pair]["access"] = cell == "True"
        if not {"True", "False"}.issuperset(tables["access"].values()):
            reading.notes.append(
                "where the tool could not read access, there is assumed to be none"
            )
    else:
        reading.assume_access("XGMI")
    for pair, link in reading.links.items():
        # The table of access says only that the kernel lists a link.
        if tables.get("dma", {}).get(pair) == "F":
            link |= {"access": False, "refusal": "no_dma"}
        if "atomics" in tables:
            link["atomics"] = link["access"] and tables["atomics"][pair] == "64,32"
    _add_nodes(reading, lines)
    return reading


def _kind_of(grid: Grid) -> str | None:
    if grid.has(r"\b(?:XGMI|PCIE)\b"):
        return "link"
    if grid.has(r"^(?:ENABLED|DISABLED)\b"):
        return "access"
    # Its title is on the line above. One further up is another table's.
    titles = _TITLES.findall("\n".join(grid.above.split("\n")[-2:]))
    title = "".join(titles[-1]).lower() if titles else ""
    return next((k for k, (end, *_) in _TABLES.items() if re.search(f"(?:{end})$", title)), None)


def _cells(kind: str, grids: Sequence[Grid]) -> dict[Pair, str]:
    _, cell, diagonal = _TABLES[kind]
    tables = []
    for grid in grids:
        pairs = grid.read(cell, diagonal, both_ways=kind in ("link", "weight")).pairs
        tables.append((grid, {pair: _SAME_WORDS.get(word, word) for pair, word in pairs.items()}))
    the_same(tables)
    return tables[0][1]


def _link(facts: dict[str, str]) -> dict[str, Any]:
    if facts["link"] != "XGMI":
        return {"kind": "pcie" if facts["link"] == "PCIE" else "unknown"}
    # Hops are always 1 on XGMI. Only the weight shows a route through other GPUs.
    weight = facts.get("weight", "")
    if weight.isdecimal() and int(weight) > kfd.ONE_HOP:
        return {"kind": "xgmi"}
    one, _, bonded = facts.get("bandwidth", "").partition("-")
    if bonded == "0":  # as the tools print it for a route through other GPUs
        return {"kind": "xgmi"}
    if not bonded or not 0 < int(one) <= int(bonded):
        return {"kind": "xgmi", "count": 1}
    return {"kind": "xgmi", "count": int(bonded) // int(one), "bandwidth": int(bonded) / 1000}


def _add_nodes(reading: Reading, lines: Sequence[Line]) -> None:
    for line in lines:
        found = re.search(r"GPU[\[ ](\d{1,3})\]? ?: \(Topology\) Numa Node: (\d{1,3})$", line.text)
        if found and int(found[1]) < len(reading.devices) and not line.is_unfinished:
            reading.devices[int(found[1])]["numa_node"] = int(found[2])
