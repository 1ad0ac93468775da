"""ZE_AFFINITY_MASK."""

import os
import re
from collections.abc import Sequence

from _torch_peer.drivers.interface.masking import Changes, Masking
from _torch_peer.errors import DriverError
from _torch_peer.model.topology import Device

MASK = "ZE_AFFINITY_MASK"


class IntelMasking(Masking):
    def mask_for(self, handles: Sequence[int], devices: Sequence[Device]) -> tuple[str, str]:
        if why := self.vendor.selection_by_torch():
            raise DriverError(f"no mask can be given under {why}")
        # A mask selects and never reorders. Entries such as 0.0 and 0.1 make one device together.
        by_root: dict[int, list[str]] = {}
        for entry in re.findall(r"[0-9]+(?:\.[0-9]+)*", os.environ.get(MASK, "")):
            if "." not in entry or os.environ.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE":
                by_root.setdefault(int(entry.partition(".")[0]), []).append(entry)
        entries = [",".join(by_root[root]) for root in sorted(by_root)]
        return MASK, ",".join(entries[handle] if entries else str(handle) for handle in handles)

    def unmask(self) -> Changes:
        # The hierarchy stays: it decides what a device is, and so its UUID.
        return {MASK: None}
