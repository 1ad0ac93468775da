"""NVIDIA's GPUs go by their UUIDs, which its tools print with GPU- or MIG- in front."""

import os

from _torch_peer.drivers.interface.naming import Naming

MASK = "CUDA_VISIBLE_DEVICES"


def is_mig(printed_name: str | None) -> bool:
    return (printed_name or "").startswith("MIG-")


class NvidiaNaming(Naming):
    kernel_modules = ("nvidia",)

    def printed_name(self, key: str) -> str:
        # Without NVML, only the mask tells a MIG instance from a GPU.
        return f"MIG-{key}" if f"MIG-{key[:8]}" in os.environ.get(MASK, "") else f"GPU-{key}"

    def driver_version(self, identity: str) -> str:
        major, rest = divmod(int(identity.split()[0]), 1000)
        return f"CUDA {major}.{rest // 10}"
