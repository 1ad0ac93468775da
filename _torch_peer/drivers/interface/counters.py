"""Error counters, and how those in sysfs are read."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from _torch_peer.drivers import sysfs
from _torch_peer.errors import DriverError


class ErrorCount(NamedTuple):
    """One reading of an error counter. Only its rise is judged."""

    value: int
    #: By how much it may rise during a measurement on a healthy link.
    tolerance: int = 0
    #: How many counts it sums, as over links. Two sums of different parts cannot be compared.
    parts: int = 1


def sum_in_sysfs(
    files: Iterable[tuple[str, str]], label: str = "", tolerance: int = 0
) -> ErrorCount | None:
    """Sums the numbers in those of some files that exist. It is None if none does.

    A file that only root may read is not offered to others, and counts as absent for them.

    Args:
        files: each as a PCI address, and a path below that device's folder.
        label: as for `sysfs.number`.
        tolerance: as in the result.

    Raises:
        DriverError: if a file exists and gives no number, as during a GPU's reset.
    """
    values = []
    for address, file in files:
        value = sysfs.number(address, file, label)
        if value is not None:
            values.append(value)
            continue
        if sysfs.may_read(address, file):
            raise DriverError(f"the file {os.path.basename(file)} in sysfs gives no number")
    if not values:
        return None
    return ErrorCount(sum(values), tolerance, parts=len(values))
