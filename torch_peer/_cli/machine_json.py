"""The machine as a file that the simulator can replay."""

import json
from dataclasses import asdict
from typing import Any

from .._host import simulation
from .._topology.model import Topology
from .._verify.model import Verdict, Verification
from ..sim._machine import FORMAT, VERSION


def render(machine: Topology, verification: Verification | None) -> str:
    devices = [asdict(device) for device in machine.devices]
    for device in devices:
        del device["index"]
    links = []
    for (a, b), link in machine._peer_links().items():
        entry: dict[str, Any] = {"from": a, "to": b, **asdict(link)}
        entry["refusal"] = entry.pop("_refusal")
        if verification is not None:
            entry.update(verdict=asdict(verification[a, b]), fault=_fault(verification[a, b]))
        links.append(entry)
    fields = {
        "format": json.dumps(FORMAT),
        "version": json.dumps(VERSION),
        "simulated": json.dumps(simulation() is not None),
        "device_type": json.dumps(machine.device_type),
        "devices": _one_per_line(devices),
        "links": _one_per_line(links),
    }
    return "{\n" + ",\n".join(f'  "{name}": {value}' for name, value in fields.items()) + "\n}"


def _one_per_line(items: list[dict[str, Any]]) -> str:
    return "[" + ",".join(f"\n    {json.dumps(item)}" for item in items) + "\n  ]"


def _fault(verdict: Verdict) -> str | None:
    """A simulator fault that gives the same status."""
    if verdict.status == "failed":
        return "crash" if len(verdict.checks) > 1 else "ipc_refused"
    return {"corrupt": "corrupt", "timeout": "hang"}.get(verdict.status)
