"""Transfers between NVIDIA GPUs, which MIG and MPS stand in the way of."""

import os
from collections.abc import Sequence

from _torch_peer import _C
from _torch_peer.drivers import sysfs
from _torch_peer.drivers.interface.transfers import Collectives, Transfers
from _torch_peer.drivers.vendors.nvidia.naming import is_mig
from _torch_peer.errors import PeerError, if_offered
from _torch_peer.support import settings


class NvidiaTransfers(Transfers):
    """Helpers share memory by CUDA's IPC."""

    map_check = "ipc_open"
    map_action = "opening the owner's memory by IPC"
    engines = ("copy", "kernel")
    driver_stages_copies = True
    collectives = Collectives(
        name="NCCL",
        levels=("LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS"),
        off_after_fault=("NCCL_WIN_ENABLE",),  # symmetric windows
    )

    def isolation(self, printed_name: str) -> str | None:
        if is_mig(printed_name):
            return "it is a MIG instance, and IPC cannot cross MIG instances"
        return None

    def check_safe_to_test(self, handle: int) -> None:
        under_mps = if_offered(lambda: _C.shares_server(self.vendor.name, handle))
        if under_mps is None:  # an older driver: look for the daemon's pipe
            pipes = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
            under_mps = os.path.exists(os.path.join(pipes, "control"))
        if under_mps and os.environ.get(settings.ALLOW_MPS) != "1":
            raise PeerError(
                "it is shared through MPS, where a test that goes wrong can end other jobs; "
                f"set {settings.ALLOW_MPS}=1 to test it anyway"
            )

    def advice_for(
        self, error_name: str, pci_addresses: Sequence[str], *, is_over_pcie: bool
    ) -> str | None:
        if error_name != "CUDA_ERROR_MAP_FAILED":
            return None
        if not is_over_pcie:  # BAR1 plays no part
            return "check again outside any sandbox, as some, such as gVisor, refuse CUDA IPC"
        now = "'nvidia-smi -q' shows BAR1's size"
        sizes = {address: sysfs.bar_bytes(address, 1) for address in pci_addresses}
        known = {address: size for address, size in sizes.items() if size}
        if known:
            smallest = min(known, key=known.__getitem__)
            now = f"BAR1 is {known[smallest] >> 20} MiB on {smallest}"
        return (
            "turn on Resizable BAR in the firmware, as a patched consumer driver needs BAR1 to "
            f"cover the GPU's memory ({now})"
        )
