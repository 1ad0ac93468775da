"""From an examination to findings, and to what a user without root can do about them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from _torch_peer.errors import PeerError
from _torch_peer.evidence.advice import FOR_A_LOST_GPU
from _torch_peer.evidence.explain import BY_FLAG, verdict_of
from _torch_peer.evidence.rules import Cause
from _torch_peer.health import expected, nccl, speeds, wiring
from _torch_peer.health.examine import Examination
from _torch_peer.health.findings import Finding, merged, of_pair
from _torch_peer.health.readings import Readings
from _torch_peer.model.topology import Topology
from _torch_peer.protect import limits
from _torch_peer.selection import choose

_CODES = {
    Cause.WRONG_BYTES: "transfer_corrupt",
    Cause.WRONG_LARGE_BYTES: "transfer_corrupt",
    Cause.LINK_ERROR: "transfer_failed",
    Cause.HUNG: "transfer_hung",
    Cause.LOST_GPU: "gpu_lost",
}
_AGAIN = "check again with the GPUs idle, --verbose and a longer --timeout"


class WayForward(NamedTuple):
    #: Devices whose pairs are all verified, each with the line that selects them, if there is one.
    groups: dict[tuple[int, ...], str | None]
    nccl_setting: str | None


def findings(node: Examination, known_good: Topology | None) -> list[Finding]:
    lost = list(_lost(node))
    found = [*_transfers(node), *_measurements(node)]
    if node.problem:
        found.append(Finding("unread", node.problem, _AGAIN))
    else:
        found += _of_description(node, known_good)
    found += nccl.ignored_settings(node.machine.vendor) if node.machine.vendor else ()
    # All else that is wrong with a lost GPU follows from that.
    gone = {device for finding in lost for device in finding.devices}
    return list(merged(lost + [finding for finding in found if gone.isdisjoint(finding.devices)]))


def way_forward(node: Examination) -> WayForward:
    topology, vendor = node.machine.topology, node.machine.vendor
    groups: dict[tuple[int, ...], str | None] = dict.fromkeys(
        choose.groups(topology, node.unverified)
    )
    for group in groups if not node.problem else ():
        with suppress(PeerError):
            groups[group] = choose.mask_line(node.backend, topology, group)
    # Whether a pair is used is not a matter of NCCL's level once its GPU is lost.
    faulty = {pair for pair in node.faulty if node.outcomes[pair].cause is not Cause.LOST_GPU}
    faulty = {pair for pair in faulty if topology.link(*pair).access}
    good = node.outcomes.keys() - node.unverified
    if vendor is None:
        return WayForward(groups, None)
    needed = limits.variables(vendor, limits.against(vendor, topology, faulty, good))
    return WayForward(groups, limits.as_text(needed) or None)


def _lost(node: Examination) -> Iterator[Finding]:
    topology = node.machine.topology
    lost = {device.index for device in topology.devices if topology.is_lost(device.index)}
    readings = node.after or node.before
    for address, listed in readings.off_the_bus.items() if readings else ():
        lost.update(listed)
        if not listed:
            evidence = (
                f"the card at {address} has fallen off the bus, and the driver does not list it"
            )
            yield Finding(
                "masked_gpu_lost" if node.machine.masks else "gpu_lost", evidence, FOR_A_LOST_GPU
            )
    if lost:
        yield Finding(
            "gpu_lost",
            "the GPU has stopped responding, or fallen off the bus",
            FOR_A_LOST_GPU,
            tuple(lost),
        )


def _of_description(node: Examination, known_good: Topology | None) -> Iterator[Finding]:
    topology, readings = node.machine.topology, node.before or Readings({}, {}, {}, {})
    if node.before is None:
        yield Finding("unread", "the driver did not give the state of the GPUs", _AGAIN)
    yield from wiring.findings(node.machine, readings.switch_links)
    for index, why in readings.unread_fabrics.items():
        if not why.is_not_offered:
            yield Finding("unread", f"its state could not be read: {why}", _AGAIN, (index,))
    if known_good:
        # A GPU that has a trait in place of a fabric has a finding of its own.
        unsure = {d.index for d in topology.devices if topology.traits(d.index) and not d.fabric}
        yield from expected.findings(topology, known_good, unsure | set(readings.unread_fabrics))


def _transfers(node: Examination) -> Iterator[Finding]:
    for pair, outcome in node.outcomes.items():
        if outcome.is_fault:
            remedy = outcome.advice or "read the kernel log"
            yield of_pair(_CODES[outcome.cause], str(outcome.reason), remedy, pair)
        elif outcome.is_untested:
            yield of_pair("untested", str(verdict_of(outcome, BY_FLAG).reason), _AGAIN, pair)


def _measurements(node: Examination) -> Iterator[Finding]:
    if node.measurements is None:
        return
    faulty = node.faulty
    for pair, found in node.measurements.items():
        if found.reason and pair not in faulty:
            yield of_pair("unmeasured", found.reason, _AGAIN, pair)
    yield from speeds.findings(node.machine.topology, node.measurements)
    if node.before and node.after:
        yield from speeds.rising_errors(node.before.error_counts, node.after.error_counts)
    else:
        yield Finding("unread", "the driver did not give its error counters", _AGAIN)
