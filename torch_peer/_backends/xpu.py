"""A native back end, joined to torch's list of xpu devices."""

import torch

from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.drivers.native import NativeBackend, all_handles
from _torch_peer.errors import UnservedError
from torch_peer._backends.adapter import vendor_errors
from torch_peer._backends.torch_start import start_through_torch
from torch_peer._torch_private import is_built_for


class XpuBackend(NativeBackend):
    def __init__(self, vendor: Vendor) -> None:
        self._in_torch = is_built_for("xpu")
        super().__init__(vendor, _torch_handles(vendor) if self._in_torch else None)

    def current_device(self) -> int:
        if not self._in_torch:
            return super().current_device()
        with vendor_errors("torch.xpu.current_device"):
            return torch.xpu.current_device()

    # As in SYCL: there is no switch, and reachable peers are always on.
    def enable(self, device: int, peer: int) -> None:
        pass

    def disable(self, device: int, peer: int) -> None:
        pass


def _torch_handles(vendor: Vendor) -> list[int]:
    """SYCL may filter and reorder the driver's devices, so the two are joined by UUID."""
    start_through_torch(vendor)
    ours = {vendor.naming.uuid(handle): handle for handle in all_handles(vendor)}
    with vendor_errors("listing torch's xpu devices"):
        count = torch.xpu.device_count()
        raw = [bytes(torch.xpu.get_device_properties(index).uuid.bytes) for index in range(count)]
    theirs = [vendor.naming.uuid_text(uuid) for uuid in raw if any(uuid)]
    if not theirs or len(set(theirs)) < count or not ours.keys() >= set(theirs):
        raise UnservedError("torch's xpu devices have no match in the driver's list")
    return [ours[uuid] for uuid in theirs]
