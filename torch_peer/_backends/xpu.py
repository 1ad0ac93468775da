"""The native xpu back end, joined to torch's device list."""

import torch

from .. import _C
from .._errors import MISSING_LIBRARY, DriverError
from .adapter import vendor_errors
from .native import NativeBackend, all_handles
from .torch_start import start_through_torch


class XpuBackend(NativeBackend):
    def __init__(self) -> None:
        self._in_torch = torch.xpu._is_compiled()
        super().__init__("xpu", _torch_handles() if self._in_torch else None)

    def current_device(self) -> int:
        if not self._in_torch:
            return super().current_device()
        with vendor_errors("torch.xpu.current_device"):
            return torch.xpu.current_device()

    # As in SYCL: Level Zero has no switch, and reachable peers are always on.
    def enable(self, device: int, peer: int) -> None:
        pass

    def disable(self, device: int, peer: int) -> None:
        pass


def _torch_handles() -> list[int]:
    """SYCL may filter and reorder Level Zero's devices, so the two are joined by UUID."""
    start_through_torch("xpu", torch.xpu)
    ours = {_C.uuid("xpu", handle): handle for handle in all_handles("xpu")}
    with vendor_errors("listing torch's xpu devices"):
        theirs = [
            bytes(torch.xpu.get_device_properties(index).uuid.bytes)
            for index in range(torch.xpu.device_count())
        ]
    if (
        not theirs
        or len(set(theirs)) < len(theirs)
        or not all(any(u) and u in ours for u in theirs)
    ):
        raise DriverError("torch's xpu devices have no match in Level Zero", MISSING_LIBRARY)
    return [ours[uuid] for uuid in theirs]
