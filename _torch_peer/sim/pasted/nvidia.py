"""nvidia-smi topo -m, and topo -p2p r."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from _torch_peer.errors import MachineFileError
from _torch_peer.sim.pasted.grids import Grid, the_same
from _torch_peer.sim.pasted.places import PATH, add_places, infer_path, path_named
from _torch_peer.sim.pasted.reading import Reading
from _torch_peer.sim.pasted.text import Line
from _torch_peer.support.arguments import Pair

_REFUSALS = {
    "OK": None,
    "CNS": "chipset",
    "GNS": "gpu",
    "TNS": "topology",
    "DR": "disabled",
    "NS": "unsupported",
    "U": None,
}
_STATUS = "|".join(_REFUSALS)
# No GPU has more, so a row that adds up to more goes through a switch.
_MOST_LINKS = 18


def read(grids: Sequence[Grid], lines: Sequence[Line]) -> Reading | None:
    ours = [grid for grid in grids if re.fullmatch(r"GPU\d+", grid.labels[0])]
    statuses = [grid for grid in ours if grid.has(rf"\b(?:{_STATUS})\b") and grid.has(r"\bX\b")]
    links = [
        grid
        for grid in ours
        if "Affinity" in grid.more_columns
        or (grid.has(rf"^X\b|NV\d|{PATH}") and grid not in statuses)
    ]
    # One that has lost its rows is known only by its command.
    statuses += [g for g in ours if _letters(g) and not g.rows and g not in links]
    reads = _tables_of_reads(sorted(statuses, key=lambda grid: grid.header.number))
    if statuses and not (links or reads):
        raise MachineFileError("of the tables of -p2p, only that of '-p2p r' gives peer access")
    if not links and not reads:
        return None
    reading = _read_links(links, lines) if links else _without_links(reads[0][0])
    if reads:
        _add_access(reading, (links or [reads[0][0]])[0], reads)
    else:
        reading.assume_access("NVLink", ". Add the output of 'nvidia-smi topo -p2p r' to give it")
        reading.notes += [
            f"the table at line {grid.header.number} is left out, as a command above it has "
            "another letter of -p2p than r"
            for grid in statuses
        ]
    return reading


def _letters(grid: Grid) -> list[str]:
    return list("".join(re.findall(r"p2p(?:status)?[ =]([rwnap]{1,5})\b", grid.above)))


def _tables_of_reads(grids: Sequence[Grid]) -> list[tuple[Grid, bool]]:
    """Each with whether that is sure. They look alike, so only the commands above them tell."""
    found = []
    letters: list[str] = []
    for grid in grids:
        letter, *letters = _letters(grid) or letters or [""]
        if letter in ("r", ""):
            found.append((grid, bool(letter)))
    return found


def _read_links(grids: Sequence[Grid], lines: Sequence[Line]) -> Reading:
    tables = [grid.read(rf"X|NV[1-9]\d?|{PATH}", "X") for grid in grids]
    the_same([(grid, cells.pairs) for grid, cells in zip(grids, tables, strict=True)])
    grid, cells = grids[0], tables[0]
    reading = Reading("nvidia", [{} for _ in grid.labels], {})
    add_places(reading, grid, cells.tails, lines)
    counts = {pair: int(cell[2:]) for pair, cell in cells.pairs.items() if cell.startswith("NV")}
    kind = _kind_of_nvlinks(grid, counts)
    for pair, cell in cells.pairs.items():
        link: dict[str, Any] = {"kind": "pcie", "pcie_path": path_named(cell)}
        if pair in counts:
            link = {"kind": kind, "count": counts[pair], "pcie_path": infer_path(reading, *pair)}
        reading.links[pair] = link
    if counts:
        route = "through NVSwitch" if kind == "nvswitch" else "direct"
        reading.notes.append(
            f"the NVLinks are assumed to be {route}, and the PCIe paths beside them are inferred"
        )
    return reading


def _kind_of_nvlinks(grid: Grid, counts: Mapping[Pair, int]) -> str:
    by_gpu: dict[int, list[int]] = {}
    for (a, _), count in counts.items():
        by_gpu.setdefault(a, []).append(count)
    if all(sum(row) <= _MOST_LINKS for row in by_gpu.values()):
        return "nvlink"
    for (a, b), count in counts.items():
        if count != (expected := min(max(by_gpu[a]), max(by_gpu[b]))):
            raise grid.rows[a].error(
                f"has NV{count} under {grid.labels[b]}, where a switch would give NV{expected}, "
                "and the table has too many links for there to be no switch"
            )
    return "nvswitch"


def _without_links(grid: Grid) -> Reading:
    pairs = grid.read(f"X|{_STATUS}", "X", both_ways=False).pairs
    notes = ["the links are unknown. Add the output of 'nvidia-smi topo -m' to give them"]
    return Reading(
        "nvidia", [{} for _ in grid.labels], {p: {"kind": "unknown"} for p in pairs}, notes
    )


def _add_access(reading: Reading, links: Grid, reads: Sequence[tuple[Grid, bool]]) -> None:
    if not any(is_sure for _, is_sure in reads):
        reading.notes.append("the table of -p2p does not show its command, and is assumed to be r")
    tables = [(g, g.read(f"X|{_STATUS}", "X", both_ways=False).pairs) for g, _ in reads]
    the_same(tables)
    grid, statuses = tables[0]
    if grid.labels != links.labels:
        raise MachineFileError(
            f"line {grid.header.number}: the table of -p2p has {len(grid.labels)} GPUs, from "
            f"{grid.labels[0]}, and that of links has {len(links.labels)}, from {links.labels[0]}"
        )
    for pair, status in statuses.items():
        reading.links[pair] |= {"access": status == "OK", "refusal": _REFUSALS[status]}
