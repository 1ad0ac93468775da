"""Reads the tables of `nvidia-smi topo -m`, which has links, and `topo -p2p r`, which has access.

`-p2p` prints a table of statuses for each of its letters, and they all look alike.
"""

import re
from collections.abc import Mapping, Sequence

from _torch_peer.errors import MachineFileError
from _torch_peer.sim.pasted.columns import PATH, add_columns, infer_path, path_named
from _torch_peer.sim.pasted.grid import Cells, Grid, one_machine
from _torch_peer.sim.pasted.reading import Fields, Reading
from _torch_peer.sim.pasted.text import Line
from _torch_peer.support.arguments import Pair

#: A machine file's refusal, for each status of `-p2p`.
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
_LINK_CELL = rf"X|NV[1-9]\d?|{PATH}"
_P2P_OPTION = re.compile(r"p2p(?:status)?[ =]([rwnap]{1,5})\b")
# No GPU has more, so a row that adds up to more goes through a switch.
_MOST_LINKS = 18


def read(grids: Sequence[Grid], lines: Sequence[Line]) -> Reading | None:
    """Returns what nvidia-smi's tables among the grids say, or None if there are none."""
    link_grids, status_grids = _sort_by_kind(grids)
    access_grids, is_letter_shown = _grids_of_letter_r(status_grids)
    if link_grids:
        reading = _read_links(link_grids, lines)
        labels = link_grids[0].labels
    elif access_grids:
        reading = _with_unknown_links(access_grids[0])
        labels = access_grids[0].labels
    elif status_grids:
        raise MachineFileError("of the tables of -p2p, only that of '-p2p r' gives peer access")
    else:
        return None

    if not access_grids:
        _assume_access(reading, left_out=status_grids)
        return reading
    if not is_letter_shown:
        reading.notes.append("the table of -p2p does not show its command, and is assumed to be r")
    _add_access(reading, access_grids, labels)
    return reading


def _sort_by_kind(grids: Sequence[Grid]) -> tuple[list[Grid], list[Grid]]:
    """The grids of `-m`, and those of `-p2p`."""
    link_grids = []
    status_grids = []
    for grid in grids:
        if not re.fullmatch(r"GPU\d+", grid.labels[0]):
            continue
        has_statuses = grid.has(rf"\b(?:{_STATUS})\b") and grid.has(r"\bX\b")
        has_links = not has_statuses and grid.has(rf"^X\b|NV\d|{PATH}")
        if has_statuses:
            status_grids.append(grid)
        if has_links or "Affinity" in grid.more_columns:
            link_grids.append(grid)
        elif not grid.rows and _letters_above(grid):
            status_grids.append(grid)  # it has lost its rows, and is known only by its command
    return link_grids, status_grids


def _letters_above(grid: Grid) -> str:
    """The letters of every `-p2p` in the commands just above a grid."""
    return "".join(_P2P_OPTION.findall(grid.above))


def _grids_of_letter_r(status_grids: Sequence[Grid]) -> tuple[list[Grid], bool]:
    """Those whose letter is r or is not shown, and whether the r of any is shown."""
    found = []
    is_letter_shown = False
    letters = ""
    for grid in status_grids:
        # The letters of a command go to the grids below it, one each.
        letters = _letters_above(grid) or letters
        if letters.startswith("r"):
            found.append(grid)
            is_letter_shown = True
        elif not letters:
            found.append(grid)
        letters = letters[1:]
    return found, is_letter_shown


def _read_links(grids: Sequence[Grid], lines: Sequence[Line]) -> Reading:
    cells = one_machine([grid.read(_LINK_CELL, diagonal="X") for grid in grids])
    reading = _devices_only(cells.grid)
    add_columns(reading, cells, lines)
    counts = {}
    for pair, cell in cells.pairs.items():
        if cell.startswith("NV"):
            counts[pair] = int(cell.removeprefix("NV"))
    kind = _kind_of_nvlinks(cells.grid, counts)
    for (device, peer), cell in cells.pairs.items():
        link: Fields
        if (device, peer) in counts:
            path = infer_path(reading, device, peer)
            link = {"kind": kind, "count": counts[device, peer], "pcie_path": path}
        else:
            link = {"kind": "pcie", "pcie_path": path_named(cell)}
        reading.links[device, peer] = link
    if counts:
        route = "through NVSwitch" if kind == "nvswitch" else "direct"
        reading.notes.append(
            f"the NVLinks are assumed to be {route}, and the PCIe paths beside them are inferred"
        )
    return reading


def _kind_of_nvlinks(grid: Grid, counts: Mapping[Pair, int]) -> str:
    """The table shows direct links and switched ones alike, so only their number tells."""
    counts_by_gpu: dict[int, list[int]] = {}
    for (device, _), count in counts.items():
        counts_by_gpu.setdefault(device, []).append(count)
    if all(sum(own) <= _MOST_LINKS for own in counts_by_gpu.values()):
        return "nvlink"
    # Through a switch, a pair has as many links as the poorer of its GPUs.
    links_to_switch = {device: max(own) for device, own in counts_by_gpu.items()}
    for (device, peer), count in counts.items():
        expected = min(links_to_switch[device], links_to_switch[peer])
        if count != expected:
            raise grid.rows[device].error(
                f"has NV{count} under {grid.labels[peer]}, where a switch would give NV{expected}, "
                "and the table has too many links for there to be no switch"
            )
    return "nvswitch"


def _devices_only(grid: Grid) -> Reading:
    return Reading("nvidia", devices=[{} for _ in grid.labels])


def _with_unknown_links(access_grid: Grid) -> Reading:
    reading = _devices_only(access_grid)
    for pair in _read_statuses(access_grid).pairs:
        reading.links[pair] = {"kind": "unknown"}
    reading.notes.append(
        "the links are unknown. Add the output of 'nvidia-smi topo -m' to give them"
    )
    return reading


def _read_statuses(grid: Grid) -> Cells:
    return grid.read(f"X|{_STATUS}", diagonal="X", is_symmetric=False)


def _add_access(reading: Reading, access_grids: Sequence[Grid], labels: list[str]) -> None:
    cells = one_machine([_read_statuses(grid) for grid in access_grids])
    grid = cells.grid
    if grid.labels != labels:
        raise MachineFileError(
            f"line {grid.header.number}: the table of -p2p has {len(grid.labels)} GPUs, from "
            f"{grid.labels[0]}, and that of links has {len(labels)}, from {labels[0]}"
        )
    for pair, status in cells.pairs.items():
        reading.links[pair]["access"] = status == "OK"
        reading.links[pair]["refusal"] = _REFUSALS[status]


def _assume_access(reading: Reading, left_out: Sequence[Grid]) -> None:
    remedy = ". Add the output of 'nvidia-smi topo -p2p r' to give it"
    reading.assume_access("NVLink", remedy)
    for grid in left_out:
        reading.notes.append(
            f"the table at line {grid.header.number} is left out, as a command above it has "
            "another letter of -p2p than r"
        )
