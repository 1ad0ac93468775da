"""Finds what only a measurement shows: slow pairs, and error counters that rise."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator

from _torch_peer.drivers.link_kinds import FAST_LINKS
from _torch_peer.health.examine import Examination
from _torch_peer.health.findings import CHECK_AGAIN, Finding, of_device, of_pair
from _torch_peer.health.readings import Readings
from _torch_peer.model.measurements import Measurement, Measurements
from _torch_peer.model.topology import Link, Topology
from _torch_peer.support.arguments import Pair

#: Healthy links reach 74 to 96% of nominal, and like pairs differ by up to a quarter.
_LEAST_SHARE = 0.7
#: Between far PCIe slots, a healthy peer path can be a tenth slower than the host path.
_LEAST_SHARE_OF_HOST = 0.8


def findings(node: Examination) -> Iterator[Finding]:
    """Yields the findings of the measurement, if there was one."""
    if node.measurements is None:
        return
    faulty = node.faulty
    for pair, measurement in node.measurements.items():
        if measurement.reason and pair not in faulty:
            yield of_pair("unmeasured", measurement.reason, CHECK_AGAIN, pair)
    yield from _slow_pairs(node.machine.topology, node.measurements)
    if node.before and node.after:
        yield from _rising_errors(node.before, node.after)
    else:
        yield Finding("unread", "the driver did not give its error counters", CHECK_AGAIN)


def _slow_pairs(topology: Topology, measurements: Measurements) -> Iterator[Finding]:
    """Only direct copies that were measured in full are judged."""
    links = topology.links()
    judged = {}
    like_rates = defaultdict(list)
    for pair, measurement in measurements.items():
        if not measurement.staged and not measurement.reason:
            judged[pair] = measurement
            like_rates[_likeness(topology, pair, links[pair])].append(measurement.bandwidth or 0)

    usual_rates = {key: statistics.median_high(rates) for key, rates in like_rates.items()}
    for pair, measurement in judged.items():
        usual_rate = usual_rates[_likeness(topology, pair, links[pair])]
        yield from _judge_rate(pair, links[pair], measurement, usual_rate)


def _likeness(topology: Topology, pair: Pair, link: Link) -> Hashable:
    """Returns a key that is equal for pairs that should be equally fast."""
    names = tuple(topology.device(index).name for index in pair)
    pcie_path = link.pcie_path if link.kind == "pcie" else None
    return names, link.kind, link.count, link.bandwidth, pcie_path


def _judge_rate(
    pair: Pair, link: Link, measurement: Measurement, usual_rate: float
) -> Iterator[Finding]:
    """Compares a pair with its nominal rate, with like pairs, and with the path by the host."""
    rate = measurement.bandwidth or 0
    due_rate = _due_rate(link)
    remedy = f"measure again with the GPUs idle; {_advice(link)}"

    is_below_nominal = due_rate is not None and rate < _LEAST_SHARE * due_rate
    is_below_likes = _can_be_compared(link) and rate < _LEAST_SHARE * usual_rate
    if is_below_nominal:
        evidence = f"it moves {rate:.3g} GB/s, of a nominal {link.bandwidth:g}"
        yield of_pair("below_nominal", evidence, remedy, pair)
    elif is_below_likes:
        evidence = f"it moves {rate:.3g} GB/s, and like pairs {usual_rate:.3g}"
        yield of_pair("below_like_pairs", evidence, remedy, pair)

    host_rate = measurement.host_bandwidth or 0
    if rate < _LEAST_SHARE_OF_HOST * host_rate:
        evidence = f"it moves {rate:.3g} GB/s, and the path through the host {host_rate:.3g}"
        is_slow = is_below_nominal or is_below_likes
        if link.kind in FAST_LINKS and due_rate and not is_slow:
            yield of_pair("host_path_faster", evidence, "nothing: the link is as designed", pair)
        else:
            yield of_pair("slower_than_host", evidence, remedy, pair)


def _due_rate(link: Link) -> float | None:
    """Returns the GB/s to hold a link to, if there is such a figure."""
    if not link.bandwidth:
        return None
    if link.kind in FAST_LINKS:
        return FAST_LINKS[link.kind].reference_rate(link.bandwidth, link.count or 1)
    # Through a CPU, a healthy pair may reach any share of nominal.
    return link.bandwidth if link.pcie_path == "PIX" else None


def _can_be_compared(link: Link) -> bool:
    """Whether links that look like this one to us really are like it."""
    if link.kind in FAST_LINKS:
        # Routes of several hops have neither figure, and differ by a factor of two.
        return bool(link.bandwidth or link.count)
    return link.kind != "unknown"


def _advice(link: Link) -> str:
    if link.kind in FAST_LINKS:
        return FAST_LINKS[link.kind].advice
    if link.kind == "pcie":
        return "check for ACS on the PCIe bridges, and whether the IOMMU translates"
    return "read the kernel log"


def _rising_errors(before: Readings, after: Readings) -> Iterator[Finding]:
    remedy = "read the kernel log; reseat the card, and its bridge or riser"
    for device, counts in before.error_counts.items():
        later_counts = after.error_counts.get(device, {})
        for name, first in counts.items():
            rise = later_counts.get(name, first).value - first.value
            if rise > first.tolerance:
                evidence = f"its count of {name} rose by {rise} during the measurement"
                yield of_device("errors_rising", evidence, remedy, device)
