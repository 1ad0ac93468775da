"""The commands that move bytes: --verify, --measure and check."""

from collections.abc import Callable

from _torch_peer.cli import dot, measured, text
from _torch_peer.cli.labels import Health
from _torch_peer.cli.layout import listed, page, show_progress, wrap
from _torch_peer.describe import machine_file
from _torch_peer.describe.fields import one_per_line
from _torch_peer.drivers.backend import Backend
from _torch_peer.health import check as health
from _torch_peer.health.examine import Examination, examine
from _torch_peer.health.findings import Finding
from _torch_peer.health.nccl import ignored_settings
from _torch_peer.model.topology import ECHO, Topology
from _torch_peer.support import ranges

_STATUSES = {True: "healthy", False: "faulty", None: "inconclusive"}


def report(
    open_backend: Callable[[], Backend], timeout: float, verifies: bool, measures: bool, form: str
) -> tuple[str, Health, str | None]:
    """The output, the outcome, and what kept the machine from being described."""
    node = examine(open_backend, timeout, verifies, measures, show_progress)
    if form == "json":
        output = machine_file.dump(node.machine)
    elif form == "dot":
        output = dot.render(node.machine, node.faulty)
    else:
        more = measured.sections(node.machine, node.measurements)
        more.append(measured.doubts(node.measurements))
        if node.faulty and verifies:
            vendor = node.machine.vendor
            more += [
                _findings(list(ignored_settings(vendor)) if vendor else []),
                _way_forward(node),
            ]
        faults = {pair: node.outcomes[pair] for pair in sorted(node.faulty)}
        output = text.render(node.machine, node.verification, faults, more)
    found = node.measurements.values() if node.measurements else ()
    has_gaps = any(outcome.is_untested for outcome in node.outcomes.values())
    has_gaps = has_gaps or any(each.bandwidth is None for each in found)
    outcome = False if node.faulty else None if has_gaps or node.problem else True
    return output, outcome, node.problem


def check(
    open_backend: Callable[[], Backend],
    timeout: float,
    measures: bool,
    known_good: Topology | None,
    form: str,
) -> tuple[str, Health]:
    node = examine(open_backend, timeout, True, measures, show_progress, takes_readings=True)
    findings = health.findings(node, known_good)
    severities = {finding.severity for finding in findings}
    outcome = False if "fault" in severities else None if "inconclusive" in severities else True
    if form == "json":
        return _as_json(node, findings, _STATUSES[outcome]), outcome
    topology, verified = node.machine.topology, len(node.outcomes) - len(node.unverified)
    claimed = sum(link.access for link in topology.links().values())
    count = len(topology.devices)
    summary = [
        f"{_STATUSES[outcome].upper()}: {count} {topology.device_type} device{'s' * (count > 1)}"
        + f"; {verified} of the {claimed} pairs with access are verified" * bool(claimed),
        *text.driver_and_masks(node.machine),
    ]
    has_faulty_part = node.faulty or any(f.code == "gpu_lost" for f in findings)
    sections = [summary, _findings(findings), _way_forward(node) if has_faulty_part else []]
    sections += measured.sections(node.machine, node.measurements)
    return page(sections, node.machine.is_simulated), outcome


def _findings(findings: list[Finding]) -> list[str]:
    lines = []
    for finding in findings:
        about = listed(finding.pairs) or ranges.as_text(finding.devices)
        subject = f": {'pairs' if finding.pairs else 'devices'} {about}" if about else ""
        lines += wrap(f"{finding.severity} {finding.code}{subject}", 2)
        lines += wrap(finding.evidence, 4) + wrap(f"To try: {finding.remedy}", 4)
    return ["Findings", *lines] if lines else []


def _way_forward(node: Examination) -> list[str]:
    groups, setting = health.way_forward(node)
    lines = ["Without root", "  These groups have only verified pairs:"]
    lines += [
        f"    [{ranges.as_text(group)}]  {mask or ''}".rstrip() for group, mask in groups.items()
    ]
    if setting and node.machine.vendor:
        library = node.machine.vendor.transfers.collectives.name
        lines += [
            f"  Or, to use all GPUs and keep torch's copies and {library} off the faulty pairs:",
            "    torch-peer run -- COMMAND",
            f"  For {library}, that sets {setting}",
        ]
    return lines if groups else []


def _as_json(node: Examination, findings: list[Finding], status: str) -> str:
    machine, (groups, setting) = node.machine, health.way_forward(node)
    document = {
        "status": status,
        "simulated": machine.is_simulated,
        **({"description": ECHO} if machine.is_simulated else {}),
        "driver": machine.driver,
        "masks": machine.masks,
        "devices": [
            {"index": d.index, "name": d.name, "uuid": d.uuid, "pci_address": d.pci_address}
            for d in machine.topology.devices
        ],
        "findings": [{"code": f.code, "severity": f.severity, **f._asdict()} for f in findings],
        "verified_groups": [{"devices": group, "mask": mask} for group, mask in groups.items()],
        "nccl_setting": setting,
        "measurements": [
            {
                "from": a,
                "to": b,
                "nominal": machine.topology.link(a, b).bandwidth,
                "bandwidth": found.bandwidth,
                "latency": found.latency,
                "staged": found.staged,
                "host_bandwidth": found.host_bandwidth,
                "reason": found.reason,
            }
            for (a, b), found in (node.measurements.items() if node.measurements else ())
        ],
    }
    return one_per_line(document)
