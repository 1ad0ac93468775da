"""How many of a node's GPUs the masks in force should leave visible."""

import os

from _torch_peer.drivers.interface.vendor import Vendor

#: An entry of a mask that is at least this long is a UUID, or the start of one.
_SHORTEST_UUID = 8


def hiding(vendor: Vendor | None) -> list[str]:
    """Returns the values of the variables in force that hide some of a vendor's GPUs."""
    if vendor is None:
        return []
    return [os.environ[name] for name in vendor.masking.unmask() if name in os.environ]


def least_visible(vendor: Vendor | None, total: int) -> int:
    """Returns how many devices must be visible on a node that has all of its `total`.

    It errs low, since a mask that is odd is no fault of the node's.
    """
    values = hiding(vendor)
    if not values:
        return total
    if len(values) > 1:  # one counts among what another leaves
        return 0
    named: set[str] = set()
    for entry in values[0].split(","):
        is_uuid = len(entry) >= _SHORTEST_UUID
        is_index = not is_uuid and entry.isdecimal() and int(entry) < total
        if entry in named:  # some drivers then show nothing
            return 0
        if not (is_uuid or is_index):  # most drivers read no further
            break
        named.add(entry)
    return min(len(named), total)
