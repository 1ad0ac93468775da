"""Whether a device can use its fabric, which spans hosts."""

from collections.abc import Sequence

from _torch_peer import _C
from _torch_peer.describe.links import note_on
from _torch_peer.drivers import vendors
from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.interface.links import wiring_of
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.drivers.native import handles_by_key
from _torch_peer.errors import DriverError, ErrorKind, PeerError
from _torch_peer.helper import process
from _torch_peer.model.topology import Fabric, Topology
from _torch_peer.support import log
from _torch_peer.support.deadline import Deadline

# The trial starts a process, so its outcome is kept. The fabric's state is read afresh.
_handles_work: dict[str, bool] = {}


def working_fabric(
    backend: Backend, device: int, deadline: Deadline, may_be_unknown: bool = False
) -> tuple[Fabric | None, str | None]:
    """The device's fabric if handles work on it, and otherwise what is known to be wrong.

    A plausible cluster UUID alone proves nothing. A failure to read the fabric, or a GPU too busy
    or full for the trial, is raised, unless it `may_be_unknown`.
    """
    vendor = backend.vendor
    if vendor is None or vendor.links.fabric is None:
        return None, None
    identity = backend.identity(device)
    with wiring_of(backend.vendor, {device: identity}) as wiring:
        fabric, traits = wiring.fabric(device), wiring.traits(device)
        printed, failure = wiring.printed_uuid(device), wiring.failure(device)
    if failure and not failure.is_not_offered and not may_be_unknown:
        raise failure
    if fabric is None or identity.key is None or printed is None:
        return None, note_on(vendor, traits)
    no_handles = note_on(vendor, [vendor.links.fabric.no_handles])
    if identity.key not in _handles_work:
        (outcome,) = _try_in_helper(vendor, {identity.key: printed}, deadline)
        if isinstance(outcome, DriverError):
            if _is_obstacle(outcome):
                if may_be_unknown:
                    return fabric, None
                raise outcome
            raise DriverError(f"{outcome}. The GPU {no_handles}", outcome.name, outcome.kind)
        _handles_work[identity.key] = outcome
    return (fabric, None) if _handles_work[identity.key] else (None, no_handles)


def with_handles_tried(backend: Backend, machine: Topology, deadline: Deadline) -> Topology:
    """The machine, with a trait on each device whose fabric cannot be used."""
    vendor = backend.vendor
    joined = [device for device in machine.devices if device.fabric]
    if vendor is None or vendor.links.fabric is None or not joined:
        return machine
    gpus = {backend.key(device.index) or "": device.uuid or "" for device in joined}
    try:
        outcomes = _try_in_helper(vendor, gpus, deadline)
    except PeerError as error:
        log.logger().warning("Fabric handles were not tried: %s", error)
        return machine
    without_handles = []
    for device, outcome in zip(joined, outcomes, strict=True):
        if outcome is not True and not _is_obstacle(outcome):
            without_handles.append(device.index)
    return machine.with_trait(vendor.links.fabric.no_handles, without_handles)


def _is_obstacle(outcome: bool | DriverError) -> bool:
    """Whether the trial could not run, which says nothing about handles."""
    return isinstance(outcome, DriverError) and outcome.kind in (ErrorKind.BUSY, ErrorKind.FULL)


def _try_in_helper(
    vendor: Vendor, printed_by_key: dict[str, str], deadline: Deadline
) -> list[bool | DriverError]:
    names = list(printed_by_key.values())
    changes = vendor.masking.expose(names[0], names, None)
    call = _try_handles, (vendor.name, list(printed_by_key))
    return list(process.call_once(call, changes, deadline))


def _try_handles(vendor_name: str, keys: Sequence[str]) -> list[bool | DriverError]:
    handles = handles_by_key(vendors.BY_NAME[vendor_name])
    outcomes: list[bool | DriverError] = []
    for key in keys:
        if key not in handles:
            raise PeerError(f"the helper process cannot see GPU {key}")
        try:
            outcomes.append(_C.exchange_fabric_handle(vendor_name, handles[key]))
        except DriverError as error:
            log.debug("A fabric handle does not work on GPU %s: %s", key, error)
            outcomes.append(False if error.is_not_offered else error)
    return outcomes
