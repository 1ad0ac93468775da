"""Reads and writes machine files. docs/machine-files.md describes the format."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from _torch_peer.describe.fields import (
    anything,
    flag,
    integer,
    list_of,
    number,
    one_of,
    one_per_line,
    or_null,
    record,
    table,
    text,
)
from _torch_peer.drivers import sysfs, vendors
from _torch_peer.drivers.interface.naming import DASHED_UUID, normal_pci_address
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.drivers.link_kinds import FAST_LINKS
from _torch_peer.errors import MachineFileError
from _torch_peer.model.topology import (
    COMMON_KINDS,
    ECHO,
    LOST,
    PCIE_PATHS,
    Device,
    Fabric,
    Link,
    Pcie,
    Topology,
)
from _torch_peer.model.verdicts import LARGE_CHECK, Verdict
from _torch_peer.support import ranges
from _torch_peer.support.arguments import Pair

FORMAT, VERSION = "torch_peer.machine", 2
MAX_BYTES, MAX_DEVICES, MAX_PAIR_SETTINGS = 32 << 20, 128, 200_000
# Memory goes by values, not bytes. A verified dump of 128 faulty devices has fewer.
MAX_VALUES = 1_000_000
MAX_NICS = 512
#: What a link may say of copies over it: GB/s, microseconds, and GB/s through the host.
TIMINGS = ("rate", "latency", "staged_rate")

TRAITS = sorted(
    {
        "acs",
        "busy",
        "full",
        "hidden",
        "iommu",
        LOST,
        *(t for v in vendors.ALL for t in v.links.traits),
    }
)
FAULTS = (
    "copy_refused",
    "corrupt",
    "corrupt_large",
    "crash",
    "dropped_kernel_stores",
    "dropped_writes",
    "hang",
    "ipc_refused",
    "link_errors",
    "pcie_errors",
    "staged",
    "unkillable",
    "zeros",
)


@dataclass(frozen=True)
class Machine:
    """All that a file holds."""

    topology: Topology
    #: None where torch or a registered back end answered.
    vendor: Vendor | None
    is_simulated: bool = False
    #: What the transfer test found, for readers.
    verdicts: Mapping[Pair, Verdict] = field(default_factory=dict)
    #: What the simulator should do wrong.
    faults: Mapping[Pair, str] = field(default_factory=dict)
    simulation: Mapping[str, Any] = field(default_factory=dict)
    #: Those of `TIMINGS` that are known.
    timings: Mapping[Pair, Mapping[str, float]] = field(default_factory=dict)
    #: For devices that the simulator should keep nearly full.
    free_mib: Mapping[int, int] = field(default_factory=dict)
    #: For readers: the driver's version, and the masks that were in force.
    driver: str | None = None
    masks: Mapping[str, str] = field(default_factory=dict)


def fault_that_replays(vendor: Vendor | None, verdict: Verdict) -> str | None:
    """A simulator fault that gives the same status."""
    if verdict.status == "failed" and vendor:
        at_mapping = verdict.checks[-1:] == (vendor.transfers.map_check,)
        return "ipc_refused" if at_mapping and vendor.transfers.mapping_tries_link else "crash"
    corrupt = "corrupt_large" if verdict.checks[-1:] == (LARGE_CHECK,) else "corrupt"
    return {"corrupt": corrupt, "timeout": "hang"}.get(verdict.status)


def dump(machine: Machine) -> str:
    topology = machine.topology
    devices = (_device_fields(machine, device) for device in topology.devices)
    links = (_link_fields(machine, pair, link) for pair, link in topology.links().items())
    return one_per_line(
        {
            "format": FORMAT,
            "version": VERSION,
            "simulated": machine.is_simulated,
            **({"description": ECHO} if machine.is_simulated else {}),
            "vendor": machine.vendor and machine.vendor.name,
            "device_type": topology.device_type,
            "driver": machine.driver,
            "masks": machine.masks,
            "devices": list(devices),
            "links": list(links),
            **({"simulation": machine.simulation} if machine.simulation else {}),
        }
    )


def _device_fields(machine: Machine, device: Device) -> dict[str, Any]:
    fabric, traits = device.fabric, machine.topology.traits(device.index)
    return {
        "name": device.name,
        "uuid": device.uuid,
        "pci_address": device.pci_address,
        "fabric": fabric and {"cluster_uuid": fabric.cluster_uuid, "clique_id": fabric.clique_id},
        "numa_node": device.numa_node,
        "cpus": device.cpus and ranges.as_text(device.cpus),
        "pcie": device.pcie and asdict(device.pcie),
        "nics": None if device.nics is None else dict(device.nics),
        **({"traits": traits} if traits else {}),
        **(
            {"free_mib": machine.free_mib[device.index]} if device.index in machine.free_mib else {}
        ),
    }


def _link_fields(machine: Machine, pair: Pair, link: Link) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "from": pair[0],
        "to": pair[1],
        "access": link.access,
        "atomics": link.atomics,
        "kind": link.kind,
        "count": link.count,
        "pcie_path": link.pcie_path,
        "bandwidth": link.bandwidth,
        "reason": link.reason,
        "refusal": link.refusal,
        **machine.timings.get(pair, {}),
    }
    if verdict := machine.verdicts.get(pair):
        fields["verdict"] = {
            "status": verdict.status,
            "reason": verdict.reason,
            "checks": verdict.checks,
        }
    if verdict or pair in machine.faults:
        fields["fault"] = machine.faults.get(pair)
    return fields


_any_text = or_null(text(r"(?s).*", "text"))
_index = integer(0, MAX_DEVICES - 1)
_fabric = record(
    {"cluster_uuid": text(DASHED_UUID, "a UUID"), "clique_id": integer(0, 2**32 - 1)},
    required=("cluster_uuid", "clique_id"),
)
_generation, _width = or_null(integer(1, len(sysfs.LANE_SPEEDS))), or_null(integer(1, 32))
_pcie_fields = {"generation": _generation, "width": _width}
_pcie = record(_pcie_fields | {f"max_{name}": read for name, read in _pcie_fields.items()})
_nic_name = text(r"(?!\.\.?$)[^\0/\ud800-\udfff]{1,63}", "the name of a NIC")
_speed = or_null(number(0.001, 100_000))
_device = record(
    {
        "name": _any_text,
        "uuid": _any_text,
        "pci_address": or_null(
            text(r"(?i)[0-9a-f]{4,8}:[0-9a-f]{2}:[01][0-9a-f]\.[0-7]", "like 0000:1b:00.0")
        ),
        "fabric": or_null(_fabric),
        "numa_node": or_null(integer(-1, 1023)),
        "cpus": or_null(text(ranges.PATTERN, 'a list of CPUs, like "0-15,32-47"')),
        "pcie": or_null(_pcie),
        "nics": or_null(table(_nic_name, one_of(*PCIE_PATHS), MAX_NICS)),
        "free_mib": integer(0, 2**20),
        "traits": list_of(one_of(*TRAITS), len(TRAITS)),
    },
    required=("name",),
)
# What a vendor's library could return. A registered back end may return any text.
_drivers_name = text(r"[^\0\ud800-\udfff]{0,255}", "text of at most 255 characters")
_link = record(
    {
        "from": _index,
        "to": _index,
        "between": list_of(_index, MAX_DEVICES),
        "access": flag,
        "atomics": or_null(flag),
        "kind": one_of(*FAST_LINKS, *COMMON_KINDS),
        "count": or_null(integer(1, 36)),
        "pcie_path": or_null(one_of(*PCIE_PATHS)),
        "bandwidth": _speed,
        "rate": _speed,
        "staged_rate": _speed,
        "latency": or_null(number(0.001, 1e6)),
        "refusal": or_null(one_of(*(code for v in vendors.ALL for code in v.links.refusals))),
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
        "vendor": or_null(one_of(*vendors.BY_NAME)),
        "device_type": text(r"[^\W\d]\w{0,79}", "the name of a device type"),
        "driver": _any_text,
        "masks": table(_any_text, _any_text, 100),
        "devices": list_of(_device, MAX_DEVICES),
        "links": list_of(_link, MAX_PAIR_SETTINGS),
        "simulation": record(
            {
                "context_ms": integer(0, 60_000),
                "driver_version": integer(1000, 65_000),
                "imex_domain": integer(0, 10**9),
                "no_libnl": flag,
                "trace": flag,
                "calls": list_of(_call, 1000),
            }
        ),
    },
    required=("devices",),
)


def parse(data: bytes) -> Machine:
    """The result has a link for every ordered pair, and an identity for each vendor's device."""
    fields = _machine(_decode(data), "")
    vendor, device_type = _vendor_and_type(fields)
    devices = tuple(_read_device(vendor, *given) for given in enumerate(fields["devices"]))
    traits = tuple(tuple(device.get("traits", ())) for device in fields["devices"])
    entries = _expand_links(fields.get("links", []), len(devices))
    indices = range(len(devices))
    rows = tuple(tuple(_read_link(entries.get((a, b), {})) for b in indices) for a in indices)
    topology = Topology(device_type, devices, rows, traits)
    _check(topology, vendor)
    simulation = fields.get("simulation", {})
    for position, call in enumerate(simulation.get("calls", [])):
        if "device" in call:
            _check_indices(f"simulation.calls[{position}]", [call["device"]], len(devices))
    faults = {pair: entry["fault"] for pair, entry in entries.items() if entry.get("fault")}
    timings = {p: {n: entry[n] for n in TIMINGS if entry.get(n)} for p, entry in entries.items()}
    return Machine(
        topology,
        vendor,
        fields.get("simulated", False),
        faults=faults,
        simulation=simulation,
        timings={pair: given for pair, given in timings.items() if given},
        free_mib={i: d["free_mib"] for i, d in enumerate(fields["devices"]) if "free_mib" in d},
        driver=fields.get("driver"),
        masks=fields.get("masks", {}),
    )


def _decode(data: bytes) -> Any:
    if len(data) > MAX_BYTES:
        raise MachineFileError(f"the file is larger than the limit of {MAX_BYTES >> 20} MiB")
    if sum(data.count(mark) for mark in (b",", b"[", b"{")) > MAX_VALUES:
        raise MachineFileError(f"the file has more than the limit of {MAX_VALUES} values")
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
            f'format must be "{FORMAT}", as in the output of torch-peer --format json'
        )
    # Before the other fields, which a newer version may have changed.
    if "version" not in document:
        raise MachineFileError(f"version is missing: a new file has {VERSION}")
    version = integer(1, 10**9)(document["version"], "version")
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


def _vendor_and_type(fields: Mapping[str, Any]) -> tuple[Vendor | None, str]:
    vendor = vendors.BY_NAME.get(fields.get("vendor") or "")
    device_type = fields.get("device_type", vendor and vendor.device_type)
    if device_type is None:
        raise MachineFileError("vendor is missing, and so is device_type")
    if "vendor" not in fields:  # as in version 1
        vendor = next(iter(vendors.of_type(device_type)), None)
    if vendor and vendor.device_type != device_type:
        raise MachineFileError(f"device_type must be {vendor.device_type} for {vendor.name}")
    return vendor, device_type


def _read_device(vendor: Vendor | None, index: int, given: Mapping[str, Any]) -> Device:
    name, uuid, address = given["name"], given.get("uuid"), given.get("pci_address")
    if vendor:
        _drivers_name(name or "", f"devices[{index}].name")
        if uuid is None:
            uuid = vendor.files.default_uuid(
                hashlib.sha256(f"{index} {name}".encode()).digest()[:16]
            )
        else:
            spelling = text(vendor.files.uuid_pattern, "a UUID as the vendor's own tool prints it")
            spelling(uuid, f"devices[{index}].uuid")
        if not address and not (vendor.files.may_lack_pci_address and "pci_address" in given):
            address = f"ffff:{index:02x}:00.0"
    fabric = given.get("fabric")
    fabric = fabric and Fabric(fabric["cluster_uuid"], fabric["clique_id"])
    node, cpus, pcie, nics = map(given.get, ("numa_node", "cpus", "pcie", "nics"))
    return Device(
        index,
        name,
        uuid,
        address and normal_pci_address(address),
        fabric,
        None if node == -1 else node,
        cpus and ranges.from_text(cpus),
        _read_pcie(pcie, f"devices[{index}].pcie") if pcie else None,
        None if nics is None else tuple(nics.items()),
    )


def _read_pcie(given: Mapping[str, Any], where: str) -> Pcie:
    """A value and its maximum stand for each other, if only one is given."""
    values = {}
    for name, limit in ((name, f"max_{name}") for name in _pcie_fields):
        values[name] = now = given.get(name, given.get(limit))
        values[limit] = most = given.get(limit, now)
        if now and most and now > most:
            raise MachineFileError(f"{where}.{name} is {now}, which is above its {limit}")
    return Pcie(**values)


def _read_link(entry: Mapping[str, Any]) -> Link:
    return Link(
        access=entry.get("access", False),
        atomics=entry.get("atomics"),
        kind=entry.get("kind", "pcie" if entry.get("pcie_path") else "unknown"),
        count=entry.get("count"),
        pcie_path=entry.get("pcie_path"),
        reason=None,
        bandwidth=entry.get("bandwidth"),
        _refusal=entry.get("refusal"),
    )


def _check_indices(where: str, indices: list[int], count: int) -> None:
    if len(set(indices)) < len(indices):
        raise MachineFileError(f"{where} names one device twice")
    if indices and max(indices) >= count:
        raise MachineFileError(f"{where} names device {max(indices)}, and there are only {count}")


def _expand_links(entries: list[dict[str, Any]], count: int) -> dict[Pair, dict[str, Any]]:
    """Later entries override the fields that they give."""
    links: dict[Any, dict[str, Any]] = {p: {} for p in itertools.permutations(range(count), 2)}
    settings = 0
    for position, entry in enumerate(entries):
        where = f"links[{position}]"
        selector = [name for name in ("from", "to", "between") if name in entry]
        if selector not in (["from", "to"], ["between"]):
            raise MachineFileError(f"{where} needs either 'from' and 'to', or 'between'")
        ends = entry["between"] if "between" in entry else [entry["from"], entry["to"]]
        _check_indices(where, ends, count)
        for pair in itertools.permutations(ends, 2) if "between" in entry else [tuple(ends)]:
            links[pair] = _with_speeds_following(links[pair], entry) | entry
            settings += 1
        if settings > MAX_PAIR_SETTINGS:
            raise MachineFileError(
                f"links sets pairs more than the limit of {MAX_PAIR_SETTINGS} times"
            )
    return links


def _with_speeds_following(link: dict[str, Any], entry: Mapping[str, Any]) -> dict[str, Any]:
    """What a link's speeds become when a later entry changes its kind or its count."""
    speeds = [name for name in ("bandwidth", "rate") if link.get(name)]
    before, after = link.get("count"), entry.get("count", link.get("count"))
    if entry.get("kind", link.get("kind")) != link.get("kind") and "kind" in link:
        return link | dict.fromkeys(speeds)
    return link | {name: link[name] * after / before for name in speeds if before and after}


def _check(topology: Topology, vendor: Vendor | None) -> None:
    links = topology.links()
    kinds = (*COMMON_KINDS, *(vendor.links.fast_links if vendor else ()))
    for (a, b), link in links.items():
        where = f"the link from {a} to {b}"
        for name in ("kind", "count", "pcie_path"):
            if getattr(link, name) != getattr(links[b, a], name):
                raise MachineFileError(f"{where} must have the same {name} as the link back")
        if link.kind not in kinds:
            lacking = vendor.name if vendor else topology.device_type
            raise MachineFileError(f"{where} has the kind {link.kind}, which {lacking} lacks")
    if vendor:
        keys = [vendor.files.key_field(device) for device in topology.devices]
        for index, key in enumerate(keys):
            if (first := keys.index(key)) < index:
                raise MachineFileError(
                    f"devices[{index}].{key[0]} repeats that of devices[{first}]"
                )
        vendor.files.check_machine(topology)
