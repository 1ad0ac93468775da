"""torch-peer check: says whether this node is healthy. The judging is in `_torch_peer.health`."""

import argparse

from _torch_peer.cli import choice, console, measured, remedies, text
from _torch_peer.cli.exit_codes import Exit, UsageError, worst_of
from _torch_peer.cli.labels import counted
from _torch_peer.cli.layout import Section, page
from _torch_peer.cli.parser import shipped_machines
from _torch_peer.describe import machine_file
from _torch_peer.describe.fields import suggestion
from _torch_peer.describe.json_layout import one_per_line
from _torch_peer.errors import MachineFileError
from _torch_peer.health.examine import Examination, Plan, examine
from _torch_peer.health.findings import Finding
from _torch_peer.health.judge import judge
from _torch_peer.health.way_forward import way_forward
from _torch_peer.model.topology import ECHO, Device, Topology
from _torch_peer.support.deadline import Deadline

_SECONDS = 60.0
_SECONDS_WITH_MEASURE = 120.0

_STATUS_OF_SEVERITY = {"fault": Exit.FAULT, "inconclusive": Exit.INCONCLUSIVE, "note": Exit.OK}
_STATUS_WORDS = {Exit.OK: "healthy", Exit.FAULT: "faulty", Exit.INCONCLUSIVE: "inconclusive"}


def main(options: argparse.Namespace, open_backend: choice.Opener) -> Exit:
    """Examines the node, and prints the findings."""
    known_good = None
    if options.expect is not None:
        known_good = _read_known_good(options.expect)

    default_timeout = _SECONDS_WITH_MEASURE if options.measure else _SECONDS
    deadline = Deadline(options.timeout or default_timeout)
    backend, indices = choice.open_within(deadline, open_backend)
    plan = Plan(verify=True, measure=options.measure, take_readings=True)
    with console.progress_line() as show_progress:
        node = examine(backend, indices, plan, deadline, show_progress)

    findings = judge(node, known_good)
    status = worst_of({_STATUS_OF_SEVERITY[finding.severity] for finding in findings})
    if options.format == "json":
        console.show(_as_json(node, findings, status))
    else:
        console.show(_as_text(node, findings, status))
    return status


def _read_known_good(name: str) -> Topology:
    """Reads the file of --expect. A pasted table will not do: it has no identities to compare."""
    shipped = shipped_machines()
    try:
        with open(shipped.get(name, name), "rb") as file:
            return machine_file.parse(file.read(machine_file.MAX_BYTES + 1)).topology
    except FileNotFoundError:
        hint = suggestion(name, sorted(shipped))
        problem = f"{name!r} is neither a file nor a shipped machine: {hint}"
    except OSError as error:
        problem = f"cannot read {name!r:.200}: {error.strerror}"
    except MachineFileError as error:
        problem = f"{name}: {error}"
    raise UsageError(f"{problem}\n--expect takes a good node's 'torch-peer --format json'")


def _as_text(node: Examination, findings: list[Finding], status: Exit) -> str:
    sections = [_summary(node, status), remedies.findings(findings)]
    has_lost_gpu = any(finding.code == "gpu_lost" for finding in findings)
    if node.faulty or has_lost_gpu:
        sections.append(remedies.without_root(node))
    if node.measurements:
        sections += measured.sections(node.machine, node.measurements)
    return page(sections, is_simulated=node.machine.is_simulated)


def _summary(node: Examination, status: Exit) -> Section:
    topology = node.machine.topology
    devices = counted(len(topology.devices), f"{topology.device_type} device")
    headline = f"{_STATUS_WORDS[status].upper()}: {devices}"
    claimed = sum(link.access for link in topology.links().values())
    if claimed:
        headline += f"; {len(node.verified)} of the {claimed} pairs with access are verified"
    return [headline, *text.driver_and_masks(node.machine)]


def _as_json(node: Examination, findings: list[Finding], status: Exit) -> str:
    machine = node.machine
    way = way_forward(node)
    document: dict[str, object] = {
        "status": _STATUS_WORDS[status],
        "simulated": machine.is_simulated,
    }
    if machine.is_simulated:
        document["description"] = ECHO
    document |= {
        "driver": machine.driver,
        "masks": machine.masks,
        "devices": [_device_fields(device) for device in machine.topology.devices],
        "findings": [_finding_fields(finding) for finding in findings],
        "verified_groups": [{"devices": group, "mask": mask} for group, mask in way.groups.items()],
        "nccl_setting": way.nccl_setting,
        "measurements": _measurement_entries(node),
    }
    return one_per_line(document)


def _device_fields(device: Device) -> dict[str, object]:
    return {
        "index": device.index,
        "name": device.name,
        "uuid": device.uuid,
        "pci_address": device.pci_address,
    }


def _finding_fields(finding: Finding) -> dict[str, object]:
    return {
        "code": finding.code,
        "severity": finding.severity,
        "evidence": finding.evidence,
        "remedy": finding.remedy,
        "devices": finding.devices,
        "pairs": finding.pairs,
    }


def _measurement_entries(node: Examination) -> list[dict[str, object]]:
    if not node.measurements:
        return []
    return [
        {
            "from": device,
            "to": peer,
            "nominal": node.machine.topology.link(device, peer).bandwidth,
            "bandwidth": measurement.bandwidth,
            "latency": measurement.latency,
            "staged": measurement.staged,
            "host_bandwidth": measurement.host_bandwidth,
            "reason": measurement.reason,
        }
        for (device, peer), measurement in node.measurements.items()
    ]
