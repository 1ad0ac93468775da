"""Intel's GPUs go by their UUIDs."""

from _torch_peer.drivers.interface.naming import Naming


class IntelNaming(Naming):
    kernel_modules = ("i915", "xe")

    # xpu-smi prints the bytes last to first.
    def uuid_text(self, uuid: bytes) -> str | None:
        return super().uuid_text(uuid[::-1])

    def uuid_bytes(self, text: str | None) -> bytes:
        return super().uuid_bytes(text)[::-1]

    def driver_version(self, identity: str) -> str:
        codes = [int(word) for word in identity.split() if word.isdecimal()]
        return "Level Zero " + " and ".join(
            f"{c >> 24}.{c >> 16 & 255}.{c & 0xFFFF}" for c in codes
        )
