"""The report for people."""

import time
from collections.abc import Mapping, Sequence

from _torch_peer.cli.labels import legend, link_label, printable
from _torch_peer.cli.layout import (
    DIM,
    GREEN,
    RED,
    YELLOW,
    explained,
    grouped,
    matrix,
    page,
    table,
    wrap,
)
from _torch_peer.describe import usable
from _torch_peer.describe.links import note_on
from _torch_peer.describe.machine_file import Machine
from _torch_peer.evidence import explain
from _torch_peer.evidence.rules import Outcome
from _torch_peer.model.topology import ECHO, Device, Topology, islands
from _torch_peer.model.verdicts import Verification
from _torch_peer.support import ranges
from _torch_peer.support.arguments import Pair

_VERDICT_CELLS = {
    "verified": "ok",
    "unsupported": "-",
    "corrupt": "BAD",
    "failed": "FAIL",
    "timeout": "HANG",
    "inconclusive": "?",
}


def render(
    machine: Machine,
    verification: Verification | None,
    faults: Mapping[Pair, Outcome],
    more: Sequence[list[str]] = (),
) -> str:
    """A test has a matrix of its own. Without one, the known `faults` show in that of the links."""
    claims = machine.topology
    topology = usable.with_vetoes(claims, faults) if verification is None else claims
    sections = [_devices(topology) + _notes(machine) + driver_and_masks(machine), _places(topology)]
    if len(topology.devices) == 1:
        sections.append(["There is one device, so there are no pairs."])
    else:
        sections += [_links(topology), _nominal(machine)]
        sections += [_groups(topology, verification), _refusals(claims)]
        if verification is None:
            sections.append(_known_faults(faults))
        else:
            sections += _verdicts(len(topology.devices), verification)
    return page([*sections, *more], machine.is_simulated)


def driver_and_masks(machine: Machine) -> list[str]:
    lines = wrap(f"Driver: {machine.driver}", 2) if machine.driver else []
    for name, value in machine.masks.items():
        entries = value if len(name + value) < 90 else value.replace(",", ", ")  # to wrap there
        lines += wrap(f"Mask: {name}={entries}", 2)
    return lines


def rates_title(title: str, machine: Machine) -> str:
    return title + f" ({ECHO})" * machine.is_simulated


def span(values: Sequence[float | None], digits: int = 3) -> str:
    """Of those that are known."""
    known = [value for value in values if value]
    ends = (f"{float(f'{end(known):.{digits}g}'):g}" for end in (min, max)) if known else ()
    return " to ".join(dict.fromkeys(ends))


def _devices(machine: Topology) -> list[str]:
    names = [printable(device.name) for device in machine.devices]
    lines = [f"Devices ({machine.device_type})"]
    for device, name in zip(machine.devices, names, strict=True):
        identity = f"{device.pci_address or '':12}  {printable(device.uuid)}"
        lines.append(f"{device.index:>3}  {name:{max(map(len, names))}}  {identity}")
    return lines


def _notes(machine: Machine) -> list[str]:
    vendor, topology = machine.vendor, machine.topology
    name = vendor.links.fabric.name if vendor and vendor.links.fabric else "Fabric"
    fabrics = grouped(
        (f"{name} {device.fabric.cluster_uuid}, clique {device.fabric.clique_id}", device.index)
        for device in topology.devices
        if device.fabric
    )
    lines = [
        f"  {fabric}: devices {ranges.as_text(members)}" for fabric, members in fabrics.items()
    ]
    notes = ((note_on(vendor, topology.traits(d.index)), d.index) for d in topology.devices)
    for note, members in grouped((note, index) for note, index in notes if note).items():
        subject = "Each of devices" if len(members) > 1 else "Device"
        lines += wrap(f"{subject} {ranges.as_text(members)} {note}", 2)
    return lines


def _places(machine: Topology) -> list[str]:
    rows = grouped((_place(device), device.index) for device in machine.devices)
    if not any(map(any, rows)):
        return []
    heading = "Devices", "NUMA node", "CPUs", "PCIe", "Nearest NICs"
    return ["Places", *table([heading, *((ranges.as_text(i), *row) for row, i in rows.items())])]


def _place(device: Device) -> tuple[str, ...]:
    def with_maximum(label: str, now: int | None, most: int | None) -> str:
        return f"{label}{now or '?'}" + (f" of {most}" if most and most != now else "")

    pcie, nics = "", ""
    if link := device.pcie:
        pcie = with_maximum("gen ", link.generation, link.max_generation)
        pcie += with_maximum(", x", link.width, link.max_width)
    if device.nics:
        nearest = [printable(name) for name, path in device.nics if path == device.nics[0][1]]
        others = f" and {len(nearest) - 2} more" if len(nearest) > 2 else ""
        nics = f"{' '.join(nearest[:2])}{others} ({device.nics[0][1]})"
    # Some hosts number their CPUs alternately, which takes hundreds of characters.
    cpus = ranges.as_text(device.cpus or ())
    if len(cpus) > 24:
        cpus = f"{cpus[:12].rpartition(',')[0]},... ({len(device.cpus or ())})"
    return "" if device.numa_node is None else str(device.numa_node), cpus, pcie, nics


def _nominal(machine: Machine) -> list[str]:
    links = machine.topology.links().values()
    rates = grouped((link_label(link), link.bandwidth) for link in links if link.bandwidth)
    shown = ", ".join(f"{label} {span(values, 4)}" for label, values in sorted(rates.items()))
    return [rates_title("Nominal GB/s, one way", machine), *wrap(shown, 2)] if rates else []


def _links(machine: Topology) -> list[str]:
    cells = {}
    for pair, link in machine.links().items():
        colour = YELLOW if link.kind in ("pcie", "unknown") else GREEN
        cells[pair] = (link_label(link), colour) if link.access else ("!" + link_label(link), RED)
    meanings = legend(list(machine.links().values()))
    if any(cell.startswith("!") for cell, _ in cells.values()):
        meanings = {"!": "no peer access", **meanings}
    return [
        "Links: can code on the row's device reach memory on the column's?",
        *matrix(len(machine.devices), cells),
        "",
        *(f"  {label:5}{meaning}" for label, meaning in meanings.items()),
    ]


def _groups(machine: Topology, verification: Verification | None) -> list[str]:
    links = machine.links()
    vetoed = {pair for pair in links if verification is not None and verification.is_vetoed(pair)}
    working = [device.index for device in machine.devices if not machine.is_lost(device.index)]
    groups = islands(working, lambda a, b: links[a, b].access and (a, b) not in vetoed)
    listed = "  ".join(f"[{ranges.as_text(group)}]" for group in groups)
    return ["Groups whose members all reach each other", *wrap(listed, 2)]


def _refusals(machine: Topology) -> list[str]:
    links = machine.links().items()
    return explained("No access", ((link.reason, pair) for pair, link in links if link.reason))


def _known_faults(faults: Mapping[Pair, Outcome]) -> list[str]:
    reasons = []
    for pair, fault in faults.items():
        verdict = explain.verdict_of(fault, explain.BY_VARIABLE)
        reasons.append((f"{verdict.status}, found {_age(fault)} ago: {verdict.reason}", pair))
    lines = explained("Known faults: the driver gives access, and a test has failed", reasons)
    if lines:
        lines.append("  To keep a job off these pairs: torch-peer run -- COMMAND")
    return lines


def _age(outcome: Outcome) -> str:
    seconds = time.time() - outcome.found_at
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if (count := int(seconds // length)) > 0:
            return f"{count} {unit}{'s' * (count > 1)}"
    return "less than a minute"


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
        ["Transfer test", *matrix(count, cells), "", *totals],
        explained("Problems", problems),
    ]
