"""The columns that nvidia-smi and xpu-smi print after the GPUs: NICs, CPUs and NUMA nodes."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from _torch_peer.model.topology import PCIE_PATHS
from _torch_peer.sim.pasted.grids import Grid, Row, is_prose
from _torch_peer.sim.pasted.reading import Reading
from _torch_peer.sim.pasted.text import Line
from _torch_peer.support import ranges

#: SOC is the old word for SYS.
PATH = "PIX|PXB|PHB|NODE|SYS|SOC"
_PATHS = re.compile(f"(?: ?(?:{PATH}))*")
_NIC = re.compile(r"NIC\d+|[a-z][\w.:-]{0,62}", re.ASCII)
_AFFINITIES = re.compile("CPU Affinity|(?<!GPU )NUMA Affinity|GPU NUMA ID")


def path_named(word: str) -> str:
    return word.replace("SOC", "SYS")


def add_places(reading: Reading, grid: Grid, tails: Sequence[str], lines: Sequence[Line]) -> None:
    columns = _AFFINITIES.findall(grid.more_columns)
    spaced = re.sub(r"NIC ?(\d)|(mlx\d_)", r" \g<0>", _AFFINITIES.split(grid.more_columns)[0])
    words = spaced.replace("NIC ", "NIC").split()
    # A header that is cut may end in a part of "CPU Affinity" or of "NIC".
    nics = list(itertools.takewhile(lambda word: _NIC.fullmatch(word), words))
    unread = []
    for device, row, tail in zip(reading.devices, grid.rows, tails, strict=True):
        paths, rest = _leading_paths(tail)
        if columns and len(paths) > len(nics):
            raise row.error("has more cells than the header has columns")
        # A row that is cut keeps its first cells. One that goes on has lost some, anywhere.
        if nics and (len(paths) >= len(nics) or not re.match(r"\d|N/A", rest)):
            device["nics"] = dict(zip(nics, paths, strict=False))
        has_affinity = _add_affinity(device, columns, rest.split(), row, reading.devices)
        if len(paths) < len(nics) or not has_affinity:
            unread.append(row.label)
    if unread:
        reading.notes.append(
            f"NICs or CPUs cannot all be read, and are left out, for {', '.join(unread)}"
        )
    below = lines[grid.end : grid.end + 2 * len(nics) + 30]
    _check_nic_rows(reading, grid, nics, below)
    _name_nics(reading, below)
    _number_nodes(reading)
    numbers = [int(label[3:]) for label in grid.labels if label[3:].isdecimal()]
    if numbers != list(range(len(numbers))):
        reading.notes.append(f"{' '.join(grid.labels)} are numbered from 0, in that order")


def infer_path(reading: Reading, a: int, b: int) -> str | None:
    """For a pair whose cell shows its fast link: at most as far as both are from one NIC."""
    ours, theirs = reading.devices[a], reading.devices[b]
    shared = ours.get("nics", {}).keys() & theirs.get("nics", {}).keys()
    bounds = [max(ours["nics"][n], theirs["nics"][n], key=PCIE_PATHS.index) for n in shared]
    if "numa_node" in ours and "numa_node" in theirs:
        bounds.append("NODE" if ours["numa_node"] == theirs["numa_node"] else "SYS")
    return min(bounds, key=PCIE_PATHS.index, default=None)


def _leading_paths(text: str) -> tuple[list[str], str]:
    cells = _PATHS.match(text)
    assert cells
    return [path_named(word) for word in re.findall(PATH, cells[0])], text[cells.end() :].strip()


def _add_affinity(
    device: dict[str, Any],
    columns: list[str],
    words: list[str],
    row: Row,
    others: Sequence[dict[str, Any]],
) -> bool:
    """Whether the columns could be read. Some drivers leave a cell empty."""
    wanted = [column for column in columns if column != "GPU NUMA ID"]
    if len(words) < len(columns) and words[-1:] == ["N/A"]:
        words = []  # a cell is empty or fused, and nothing tells which
    elif len(words) < len(columns) or (row.line.is_unfinished and len(words) <= len(wanted)):
        words = words[:-1]  # the last may be cut
    values = dict(zip(wanted, words, strict=False))
    if re.fullmatch(ranges.PATTERN, cpus := values.get("CPU Affinity", "")):
        ends = [int(number) for number in re.split("[,-]", cpus)]
        lists = {other.get("cpus", "") for other in others} - {cpus}
        starts_another = len(words) == 1 and any(text.startswith(cpus) for text in lists)
        if ends != sorted(ends) or starts_another:  # it is cut
            return False
        device["cpus"] = cpus
    # With GPU memory as nodes of its own, the host's comes first.
    if node := re.match(r"\d{1,3}\b", values.get("NUMA Affinity", "")):
        device["numa_node"] = int(node[0])
    return len(values) == len(wanted)


def _check_nic_rows(reading: Reading, grid: Grid, nics: list[str], below: Sequence[Line]) -> None:
    for line in below:
        found = re.search(rf"(?<!\S)(\S{{1,63}}) ((?:{PATH}).*)", line.text)
        if not found or found[1] not in nics or is_prose(found[2]):
            continue
        paths, _ = _leading_paths(found[2])
        for label, device, path in zip(grid.labels, reading.devices, paths, strict=False):
            if (back := device.get("nics", {}).get(found[1], path)) != path:
                raise Row(found[1], "", line).error(
                    f"has {path} under {label}, and the way back is {back}"
                )


def _name_nics(reading: Reading, below: Sequence[Line]) -> None:
    whole = (line.text for line in below if not line.is_unfinished)
    entries = (re.search(r"(NIC\d+): ([\w.:-]+)$", text) for text in whole)
    legend = {entry[1]: entry[2] for entry in entries if entry}
    for device in reading.devices:
        if "nics" in device and len(set(legend.values())) == len(legend):
            device["nics"] = {legend.get(nic, nic): path for nic, path in device["nics"].items()}


def _number_nodes(reading: Reading) -> None:
    """Older tables have no column for the node."""
    cpus = list(dict.fromkeys(device["cpus"] for device in reading.devices if "cpus" in device))
    known = {d["cpus"]: d["numa_node"] for d in reading.devices if "cpus" in d and "numa_node" in d}
    if len(cpus) > 1 and not any("numa_node" in device for device in reading.devices):
        known = {text: node for node, text in enumerate(sorted(cpus, key=ranges.from_text))}
        reading.notes.append("each list of CPUs is assumed to be a NUMA node, numbered in order")
    for device in reading.devices:
        if device.get("cpus") in known:
            device.setdefault("numa_node", known[device["cpus"]])
