"""The report for people."""

import os
import sys
import textwrap
from collections.abc import Iterable, Mapping
from typing import TypeVar

from ..describe import note_on
from ..machine_file import Machine
from ..model import Pair, Topology, Verification, islands
from ..vendor import LOST
from .labels import legend, link_label, printable

Item = TypeVar("Item")

WIDTH = 100
GREEN, YELLOW, RED, DIM = 32, 33, 31, 2
SIMULATED = "SIMULATED: no real GPU was involved."

_VERDICT_CELLS = {
    "verified": "ok",
    "unsupported": "-",
    "corrupt": "BAD",
    "failed": "FAIL",
    "timeout": "HANG",
    "inconclusive": "?",
}


def render(machine: Machine, verification: Verification | None) -> str:
    topology = machine.topology
    sections = [[SIMULATED]] if machine.is_simulated else []
    sections.append(_devices(topology) + _notes(machine))
    if len(topology.devices) == 1:
        sections.append(["There is one device, so there are no pairs."])
    else:
        sections += [_links(topology), _groups(topology, verification), _refusals(topology)]
        if verification is not None:
            sections += _verdicts(len(topology.devices), verification)
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _devices(machine: Topology) -> list[str]:
    names = [printable(device.name) for device in machine.devices]
    lines = [f"Devices ({machine.device_type})"]
    for device, name in zip(machine.devices, names, strict=True):
        identity = f"{device.pci_address or '':12}  {printable(device.uuid)}"
        lines.append(f"{device.index:>3}  {name:{max(map(len, names))}}  {identity}")
    return lines


def _notes(machine: Machine) -> list[str]:
    vendor, topology = machine.vendor, machine.topology
    name = vendor.fabric.name if vendor and vendor.fabric else "Fabric"
    fabrics = _by_text(
        (f"{name} {device.fabric.cluster_uuid}, clique {device.fabric.clique_id}", device.index)
        for device in topology.devices
        if device.fabric
    )
    lines = [f"  {fabric}: devices {_ranges(members)}" for fabric, members in fabrics.items()]
    notes = ((note_on(vendor, traits), index) for index, traits in enumerate(topology._traits))
    for note, members in _by_text((note, index) for note, index in notes if note).items():
        subject = "Each of devices" if len(members) > 1 else "Device"
        lines += _wrap(f"{subject} {_ranges(members)} {note}", 2)
    return lines


def _links(machine: Topology) -> list[str]:
    cells = {}
    for pair, link in machine._peer_links().items():
        colour = YELLOW if link.kind in ("pcie", "unknown") else GREEN
        cells[pair] = (link_label(link), colour) if link.access else ("!" + link_label(link), RED)
    meanings = legend(list(machine._peer_links().values()))
    if any(cell.startswith("!") for cell, _ in cells.values()):
        meanings = {"!": "no peer access", **meanings}
    return [
        "Links: can code on the row's device reach memory on the column's?",
        *_matrix(len(machine.devices), cells),
        "",
        *(f"  {label:5}{meaning}" for label, meaning in meanings.items()),
    ]


def _matrix(count: int, cells: Mapping[Pair, tuple[str, int]]) -> list[str]:
    width = 1 + max(4, *(len(cell) for cell, _ in cells.values()))
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    coloured = coloured and os.environ.get("TERM") != "dumb"

    def paint(cell: str, colour: int) -> str:
        return f"\x1b[{colour}m{cell:>{width}}\x1b[0m" if coloured else f"{cell:>{width}}"

    return ["   " + "".join(f"{b:>{width}}" for b in range(count))] + [
        f"{a:>3}" + "".join(paint(*cells.get((a, b), ("X", DIM))) for b in range(count))
        for a in range(count)
    ]


def _groups(machine: Topology, verification: Verification | None) -> list[str]:
    links = machine._peer_links()
    vetoed = frozenset() if verification is None else verification._vetoed
    working = [index for index, traits in enumerate(machine._traits) if LOST not in traits]
    groups = islands(working, lambda a, b: links[a, b].access and (a, b) not in vetoed)
    listed = "  ".join(f"[{_ranges(group)}]" for group in groups)
    return ["Groups whose members all reach each other", *_wrap(listed, 2)]


def _refusals(machine: Topology) -> list[str]:
    links = machine._peer_links().items()
    return _explained("No access", ((link.reason, pair) for pair, link in links if link.reason))


def _verdicts(count: int, verification: Verification) -> list[list[str]]:
    verdicts = {pair: verification[pair] for pair in verification}
    colours = {"verified": GREEN, "unsupported": DIM, "inconclusive": YELLOW}
    cells = {p: (_VERDICT_CELLS[v.status], colours.get(v.status, RED)) for p, v in verdicts.items()}
    statuses = [verdict.status for verdict in verdicts.values()]
    totals = [f"  {c:5}{statuses.count(s)} {s}" for s, c in _VERDICT_CELLS.items() if s in statuses]
    problems = (
        (f"{verdict.status}: {verdict.reason}", pair)
        for pair, verdict in verdicts.items()
        if verdict.status not in ("verified", "unsupported")
    )
    return [
        ["Transfer test", *_matrix(count, cells), "", *totals],
        _explained("Problems", problems),
    ]


def _explained(title: str, reasons: Iterable[tuple[str, Pair]]) -> list[str]:
    """Each reason once, with its pairs. Devices that have the same peers share an entry."""
    lines = []
    for reason, pairs in _by_text(reasons).items():
        peers = {a: _ranges([peer for device, peer in pairs if device == a]) for a, _ in pairs}
        sources = _by_text((targets, a) for a, targets in peers.items())
        listed = "  ".join(f"{_ranges(a)}->{targets}" for targets, a in sources.items())
        lines += _wrap(listed, 2) + _wrap(printable(reason), 4)
    return [title, *lines] if lines else []


def _by_text(items: Iterable[tuple[str, Item]]) -> dict[str, list[Item]]:
    grouped: dict[str, list[Item]] = {}
    for key, item in items:
        grouped.setdefault(key, []).append(item)
    return grouped


def _ranges(indices: list[int]) -> str:
    starts = [index for index in indices if index - 1 not in indices]
    ends = [index for index in indices if index + 1 not in indices]
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))


def _wrap(line: str, indent: int) -> list[str]:
    margin = " " * indent
    return textwrap.wrap(
        line, WIDTH, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False
    )
