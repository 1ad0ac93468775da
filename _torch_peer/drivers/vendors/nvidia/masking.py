"""CUDA_VISIBLE_DEVICES, and NVML's numbers for GPUs, which frameworks call physical ids."""

import os
from collections.abc import Sequence
from contextlib import suppress

from _torch_peer.drivers.interface.masking import Changes, Masking
from _torch_peer.drivers.vendors.nvidia.lazy_nvml import load_nvml
from _torch_peer.drivers.vendors.nvidia.naming import MASK
from _torch_peer.errors import DriverError, InvalidDeviceError
from _torch_peer.model.topology import Device


class NvidiaMasking(Masking):
    def mask_for(self, handles: Sequence[int], devices: Sequence[Device]) -> tuple[str, str]:
        if MASK not in os.environ:
            return MASK, ",".join(map(str, handles))
        # The driver lists a mask's entries in order. Numbers if possible: frameworks assume them.
        entries = os.environ[MASK].split(",")
        chosen = [entry.strip() for handle in handles for entry in entries[handle : handle + 1]]
        are_numbers = len(chosen) == len(handles) and all(map(str.isdecimal, chosen))
        return MASK, ",".join(chosen if are_numbers else (device.uuid or "" for device in devices))

    def expose(
        self, own: str, printed_names: Sequence[str], visible_under: Changes | None
    ) -> Changes:
        return {MASK: ",".join(dict.fromkeys(printed_names))}

    def has_physical_gpus(self) -> bool:
        with suppress(DriverError, InvalidDeviceError):
            return bool(self.physical_keys([0]))
        return False

    def physical_keys(self, physical_ids: Sequence[int]) -> list[str]:
        return load_nvml().keys_of(physical_ids)  # type: ignore[no-any-return]

    def all_on_fast_links(self, physical_ids: Sequence[int]) -> bool:
        return bool(load_nvml().all_on_nvlink(physical_ids))
