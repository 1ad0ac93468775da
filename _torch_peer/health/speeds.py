"""Faults that show in a measurement."""

import statistics
from collections.abc import Iterator, Mapping

from _torch_peer.drivers.interface.links import ErrorCount
from _torch_peer.drivers.link_kinds import FAST_LINKS
from _torch_peer.health.findings import Finding, of_pair
from _torch_peer.model.measurements import Measurements
from _torch_peer.model.topology import Link, Topology
from _torch_peer.support.arguments import Pair

#: Healthy links reach 74 to 96% of nominal, and like pairs differ by up to a quarter.
_LEAST_SHARE = 0.7
#: Between far PCIe slots, a healthy peer path can be a tenth slower than the host path.
_LEAST_SHARE_OF_HOST = 0.8
_IDLE = "measure again with the GPUs idle"
_ON_PCIE = "check for ACS on the PCIe bridges, and whether the IOMMU translates"


def findings(topology: Topology, measured: Measurements) -> Iterator[Finding]:
    links = topology.links()
    direct = {p: m for p, m in measured.items() if not m.staged and not m.reason}
    like: dict[object, list[float]] = {}
    for pair, found in direct.items():
        like.setdefault(_likeness(topology, pair, links[pair]), []).append(found.bandwidth or 0)
    usual = {key: statistics.median_high(rates) for key, rates in like.items()}
    for pair, found in direct.items():
        link, rate, host = links[pair], found.bandwidth or 0, found.host_bandwidth or 0
        fast, others = FAST_LINKS.get(link.kind), usual[_likeness(topology, pair, link)]
        advice = fast.advice if fast else _ON_PCIE if link.kind == "pcie" else "read the kernel log"
        remedy = f"{_IDLE}; {advice}"
        # Through a CPU, a healthy pair may reach any share of nominal.
        expected = link.bandwidth if fast or link.pcie_path == "PIX" else None
        if fast and expected:
            expected = fast.reference_rate(expected, link.count or 1)
        # Routes of several hops look alike to us, and differ by a factor of two.
        has_likes = link.bandwidth or link.count if fast else link.kind != "unknown"
        is_slow = True
        if expected and rate < _LEAST_SHARE * expected:
            evidence = f"it moves {rate:.3g} GB/s, of a nominal {link.bandwidth:g}"
            yield of_pair("below_nominal", evidence, remedy, pair)
        elif rate < _LEAST_SHARE * others and has_likes:
            evidence = f"it moves {rate:.3g} GB/s, and like pairs {others:.3g}"
            yield of_pair("below_like_pairs", evidence, remedy, pair)
        else:
            is_slow = False
        if rate < _LEAST_SHARE_OF_HOST * host:
            evidence = f"it moves {rate:.3g} GB/s, and the path through the host {host:.3g}"
            if fast and expected and not is_slow:
                yield of_pair(
                    "host_path_faster", evidence, "nothing: the link is as designed", pair
                )
            else:
                yield of_pair("slower_than_host", evidence, remedy, pair)


def _likeness(topology: Topology, pair: Pair, link: Link) -> object:
    names = tuple(topology.devices[end].name for end in pair)
    return names, link.kind, link.count, link.bandwidth, link.kind == "pcie" and link.pcie_path


def rising_errors(
    before: Mapping[int, Mapping[str, ErrorCount]], after: Mapping[int, Mapping[str, ErrorCount]]
) -> Iterator[Finding]:
    for device, counts in before.items():
        for name, (first, tolerance) in counts.items():
            last = after.get(device, counts).get(name, counts[name]).value
            if last - first > tolerance:
                evidence = f"its count of {name} rose by {last - first} during the measurement"
                remedy = "read the kernel log; reseat the card, and its bridge or riser"
                yield Finding("errors_rising", evidence, remedy, (device,))
