"""How fast each simulated link is, where its machine file does not say."""

from typing import NamedTuple

from _torch_peer.describe.machine_file import Machine
from _torch_peer.drivers.pci import nominal_rate
from _torch_peer.model.topology import Link
from _torch_peer.support.arguments import Pair

#: The nominal GB/s of one link.
_PER_LINK = {"nvlink": 25.0, "nvswitch": 25.0, "xgmi": 50.0, "xelink": 26.0}
#: The rate of a link that has no nominal one.
_UNRATED = {"same_card": 190.0, "pcie": 20.0, "unknown": 20.0}


class Speeds(NamedTuple):
    """In GB/s and microseconds, in the order of csrc/sim/machine.h."""

    bandwidth: float
    rate: float
    staged_rate: float
    latency: float
    staged_latency: float


def speeds(machine: Machine) -> dict[Pair, Speeds]:
    links = machine.topology.links()
    given = {k.kind: k.bandwidth / k.count for k in links.values() if k.bandwidth and k.count}
    slots = [nominal_rate(device.pcie) for device in machine.topology.devices]

    def nominal(link: Link, slot: float) -> float:
        if link.kind == "pcie":
            return min(link.bandwidth or slot, slot or link.bandwidth or 0)
        # Only Intel's driver has a rate for a route of several links.
        count = link.count or link.kind == "xelink"
        return link.bandwidth or (_PER_LINK | given).get(link.kind, 0) * count

    found = {}
    for (a, b), link in links.items():
        slot, timings = min(slots[a] or 0, slots[b] or 0), machine.timings.get((a, b), {})
        bandwidth = nominal(link, slot)
        found[a, b] = Speeds(
            bandwidth,
            timings.get("rate", 0.85 * bandwidth or _UNRATED.get(link.kind, 35.0)),
            # Without access, a copy has only one rate.
            timings.get("staged_rate")
            or (not link.access and timings.get("rate"))
            or 0.4 * (bandwidth if link.kind == "pcie" else slot)
            or 12.0,
            timings.get("latency", 2.0),
            15.0 if link.access else timings.get("latency", 15.0),
        )
    return found
