"""nvidia-smi topo -m, and topo -p2p r."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...arguments import Pair
from ...errors import MachineFileError
from .grids import Grid, the_same
from .places import PATH, add_places, infer_path, path_named
from .reading import Reading
from .text import Line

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
    statuses += [grid for grid in ours if _capability(grid) and not grid.rows and grid not in links]
    reads = [grid for grid in statuses if _capability(grid) in ("r", None)]
    if not links and not reads:
        return None
    reading = _read_links(links, lines) if links else _without_links(reads[0])
    if reads:
        _add_access(reading, reads)
    else:
        reading.assume_access("NVLink", ". Add the output of 'nvidia-smi topo -p2p r' to give it")
    return reading


def _capability(grid: Grid) -> str | None:
    """The tables of -p2p look alike, so only the command above one tells what it shows."""
    letters = re.findall(r"p2p(?:status)?[ =]([rwnap])\b", grid.above)
    return letters[-1] if letters else None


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


def _add_access(reading: Reading, grids: Sequence[Grid]) -> None:
    named = [grid for grid in grids if _capability(grid)]
    if not named:
        reading.notes.append("the table of -p2p does not show its command, and is assumed to be r")
    tables = [(g, g.read(f"X|{_STATUS}", "X", both_ways=False).pairs) for g in named or grids]
    the_same(tables)
    grid, statuses = tables[0]
    if len(grid.labels) != len(reading.devices):
        raise MachineFileError(
            f"line {grid.header.number}: the table of -p2p has {len(grid.labels)} GPUs, and that "
            f"of links has {len(reading.devices)}"
        )
    for pair, status in statuses.items():
        reading.links[pair] |= {"access": status == "OK", "refusal": _REFUSALS[status]}
