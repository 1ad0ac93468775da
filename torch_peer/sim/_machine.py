"""Loads and checks a machine file. docs/simulator.md describes the format."""

import hashlib
import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from .._backends.native import dashed
from .._topology.describe import REFUSALS
from .._topology.model import Kind
from ._fields import (
    MachineFileError,
    anything,
    flag,
    integer,
    list_of,
    one_of,
    or_null,
    record,
    suggestion,
    text,
)

FORMAT, VERSION = "torch_peer.machine", 1
MAX_BYTES, MAX_DEVICES, MAX_PAIR_SETTINGS, MAX_NVLINKS = 32 << 20, 128, 200_000, 36

SHIPPED = Path(__file__).with_name("machines")

TRAITS = (
    "busy",
    "exclusive",
    "fabric_failed",
    "fabric_pending",
    "full",
    "hidden",
    "integrated",
    "links_asleep",
    "no_imex",
)
FAULTS = (
    "corrupt",
    "crash",
    "dropped_kernel_stores",
    "dropped_writes",
    "hang",
    "ipc_refused",
    "staged",
    "unkillable",
    "zeros",
)
_KINDS_OF = {"cuda": ("nvlink", "nvswitch"), "xpu": ("xelink",)}

_UUID = r"(?i:[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})"
_index = integer(0, MAX_DEVICES - 1)
_fabric = record(
    {"cluster_uuid": text(_UUID, "a UUID"), "clique_id": integer(0, 2**32 - 1)},
    required=("cluster_uuid", "clique_id"),
)
_device = record(
    {
        "name": or_null(text(r"[^\0\ud800-\udfff]{0,255}", "text of at most 255 characters")),
        "uuid": or_null(text(rf"(GPU-|MIG-)?{_UUID}", "a UUID as nvidia-smi or xpu-smi prints it")),
        "pci_address": or_null(
            text(r"(?i)[0-9a-f]{4,8}:[0-9a-f]{2}:[01][0-9a-f]\.[0-7]", "like 0000:1b:00.0")
        ),
        "fabric": or_null(_fabric),
        "traits": list_of(one_of(*TRAITS), len(TRAITS)),
    },
    required=("name",),
)
_link = record(
    {
        "from": _index,
        "to": _index,
        "between": list_of(_index, MAX_DEVICES),
        "access": flag,
        "atomics": or_null(flag),
        "kind": one_of(*get_args(Kind)),
        "count": or_null(integer(1, MAX_NVLINKS)),
        "pcie_path": or_null(one_of("PIX", "PXB", "PHB", "NODE", "SYS")),
        "refusal": or_null(one_of(*REFUSALS)),
        "fault": or_null(one_of(*FAULTS)),
        "reason": anything,
        "verdict": anything,
    }
)
_call = record(
    {
        "function": text(r"[A-Za-z0-9_]{1,80}\*?", "a function's name, or a prefix and *"),
        "error": integer(0, 2**31 - 1),
        "device": _index,
        "skip": integer(0, 10**9),
        "times": integer(0, 10**9),
        "delay_ms": integer(0, 600_000),
    },
    required=("function",),
)
_machine = record(
    {
        "format": anything,
        "version": anything,
        "description": anything,
        "simulated": flag,
        "device_type": one_of(*_KINDS_OF),
        "devices": list_of(_device, MAX_DEVICES),
        "links": list_of(_link, MAX_PAIR_SETTINGS),
        "simulation": record(
            {
                "context_ms": integer(0, 60_000),
                "driver_version": integer(1000, 65_000),
                "trace": flag,
                "calls": list_of(_call, 1000),
            }
        ),
    },
    required=("device_type", "devices"),
)


@dataclass
class Machine:
    """A checked machine, with an identity for every device and a link for every ordered pair."""

    device_type: str
    devices: list[dict[str, Any]]
    links: dict[tuple[int, int], dict[str, Any]]
    simulation: dict[str, Any]


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.json"))


def load(name_or_path: str) -> Machine:
    names = shipped_names()
    path = SHIPPED / f"{name_or_path}.json" if name_or_path in names else name_or_path
    try:
        with open(path, "rb") as file:
            return parse(file.read(MAX_BYTES + 1))
    except FileNotFoundError:
        problem = f"is neither a file nor a shipped machine: {suggestion(name_or_path, names)}"
        raise MachineFileError(f"{name_or_path!r} {problem}") from None
    except OSError as error:
        raise MachineFileError(f"cannot read {name_or_path!r}: {error.strerror}") from None
    except MachineFileError as error:
        raise MachineFileError(f"{name_or_path}: {error}") from None


def parse(data: bytes) -> Machine:
    fields = _machine(_decode(data), "")
    device_type = fields["device_type"]
    devices = _complete_devices(device_type, fields["devices"])
    links = _expand_links(fields.get("links", []), len(devices))
    _check_links(device_type, devices, links)
    simulation = fields.get("simulation", {})
    for position, call in enumerate(simulation.get("calls", [])):
        if "device" in call:
            _check_indices(f"simulation.calls[{position}]", [call["device"]], len(devices))
    return Machine(device_type, devices, links, simulation)


def _decode(data: bytes) -> Any:
    if len(data) > MAX_BYTES:
        raise MachineFileError(f"the file is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        # Given bytes, json reads UTF-8, UTF-16 and UTF-32, with or without a byte order mark.
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise MachineFileError(f"byte {error.start} is not text: save it as UTF-8") from None
    except RecursionError:
        raise MachineFileError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise MachineFileError(f"it is not valid JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise MachineFileError(
            f'format must be "{FORMAT}", as in the output of python -m torch_peer --format json'
        )
    # Before the other fields, which a newer version may have changed.
    version = integer(1, 10**9)(document.get("version"), "version")
    if version > VERSION:
        raise MachineFileError(
            f"version is {version}, and this release reads up to {VERSION}: upgrade torch_peer"
        )
    return document


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in items:
        if name in fields:
            raise MachineFileError(f"the field {name[:80]!r} appears twice in one object")
        fields[name] = value
    return fields


def _complete_devices(device_type: str, given: list[dict[str, Any]]) -> list[dict[str, Any]]:
    devices: list[dict[str, Any]] = []
    for index, device in enumerate(given):
        made_up = dashed(hashlib.sha256(f"{index} {device['name']}".encode()).digest()[:16])
        uuid = device.get("uuid") or made_up
        address = device.get("pci_address")
        if address is None and device_type == "cuda":
            address = f"ffff:{index:02x}:00.0"
        is_mig = uuid.startswith("MIG-")
        complete = {
            "name": device["name"] or "",
            "uuid": uuid[-36:].lower(),
            "pci": None if address is None else _pci_number(address),
            "fabric": device.get("fabric"),
            "traits": device.get("traits", []) + ["mig"] * is_mig,
        }
        for other, earlier in enumerate(devices):
            if earlier["uuid"] == complete["uuid"]:
                raise MachineFileError(f"devices[{index}].uuid repeats that of devices[{other}]")
            may_share = device_type == "xpu" or (is_mig and "mig" in earlier["traits"])
            if earlier["pci"] == complete["pci"] and not may_share:
                raise MachineFileError(
                    f"devices[{index}].pci_address repeats that of devices[{other}], "
                    "which only MIG instances may do"
                )
        devices.append(complete)
    return devices


def _pci_number(address: str) -> int:
    domain, bus, slot, function = (int(n, 16) for n in address.replace(".", ":").split(":"))
    return domain << 16 | bus << 8 | slot << 3 | function


def _check_indices(where: str, indices: list[int], count: int) -> None:
    if len(set(indices)) < len(indices):
        raise MachineFileError(f"{where} names one device twice")
    if indices and max(indices) >= count:
        raise MachineFileError(f"{where} names device {max(indices)}, and there are only {count}")


def _expand_links(entries: list[dict[str, Any]], count: int) -> dict[tuple[int, int], Any]:
    """Later entries override the fields that they give."""
    links: dict[tuple[int, int], Any] = {p: {} for p in itertools.permutations(range(count), 2)}
    settings = 0
    for position, entry in enumerate(entries):
        where = f"links[{position}]"
        selector = [name for name in ("from", "to", "between") if name in entry]
        if selector not in (["from", "to"], ["between"]):
            raise MachineFileError(f"{where} needs either 'from' and 'to', or 'between'")
        ends = entry["between"] if "between" in entry else [entry["from"], entry["to"]]
        _check_indices(where, ends, count)
        for pair in itertools.permutations(ends, 2) if "between" in entry else [tuple(ends)]:
            links[pair].update(entry)
            settings += 1
        if settings > MAX_PAIR_SETTINGS:
            raise MachineFileError(
                f"links sets pairs more than the limit of {MAX_PAIR_SETTINGS} times"
            )
    for link in links.values():
        link.setdefault("kind", "pcie" if link.get("pcie_path") else "unknown")
    return links


def _check_links(
    device_type: str, devices: list[dict[str, Any]], links: dict[tuple[int, int], Any]
) -> None:
    nvlinks = [0] * len(devices)
    for (a, b), link in links.items():
        where, kind = f"the link from {a} to {b}", link["kind"]
        for name in ("kind", "count", "pcie_path"):
            if link.get(name) != links[b, a].get(name):
                raise MachineFileError(f"{where} must have the same {name} as the link back")
        if kind not in (*_KINDS_OF[device_type], "same_card", "pcie", "unknown"):
            raise MachineFileError(f"{where} has the kind {kind}, which {device_type} lacks")
        if kind == "nvswitch" and not link.get("count"):
            raise MachineFileError(f"{where} has the kind nvswitch, so it needs a count")
        if kind == "pcie" and device_type == "cuda" and not link.get("pcie_path"):
            raise MachineFileError(f"{where} has the kind pcie, so it needs a pcie_path")
        if kind == "same_card" and device_type == "cuda" and devices[a]["pci"] != devices[b]["pci"]:
            raise MachineFileError(f"{where} has the kind same_card, but two PCI addresses")
        nvlinks[a] += (link.get("count") or 0) if kind == "nvlink" else 0
        if nvlinks[a] > MAX_NVLINKS:
            raise MachineFileError(f"device {a} has a count of NVLinks above {MAX_NVLINKS}")
