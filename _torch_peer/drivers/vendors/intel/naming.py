"""Intel's GPUs go by their UUIDs."""

from _torch_peer.drivers.interface.naming import Naming


class IntelNaming(Naming):
    """Spells a UUID as xpu-smi does, with its bytes last to first."""

    def uuid_text(self, uuid: bytes) -> str | None:
        return super().uuid_text(uuid[::-1])

    def uuid_bytes(self, text: str | None) -> bytes:
        return super().uuid_bytes(text)[::-1]

    def driver_version(self, identity: str) -> str:
        # There is a number for each driver that is installed.
        versions = [_dotted(int(word)) for word in identity.split() if word.isdecimal()]
        return "Level Zero " + " and ".join(versions)


def _dotted(code: int) -> str:
    major = code >> 24
    minor = (code >> 16) & 0xFF
    build = code & 0xFFFF
    return f"{major}.{minor}.{build}"
