"""What a table says, on its way to being a machine file."""

from dataclasses import dataclass, field
from typing import Any

from _torch_peer.describe.machine_file import FORMAT
from _torch_peer.support.arguments import Pair


@dataclass
class Reading:
    vendor: str
    #: With the fields of a machine file.
    devices: list[dict[str, Any]]
    links: dict[Pair, dict[str, Any]]
    #: What was assumed or left out, as sentences.
    notes: list[str] = field(default_factory=list)

    def assume_access(self, over: str, remedy: str = "") -> None:
        for link in self.links.values():
            link["access"] = link["kind"] not in ("pcie", "unknown")
        assumed = f"it is assumed over {over}, and nowhere else"
        self.notes.append(f"the table does not give peer access, so {assumed}{remedy}")

    def document(self) -> dict[str, Any]:
        links = []
        for (a, b), link in self.links.items():
            atomics = link["access"] and link["kind"] not in ("pcie", "unknown")
            links.append({"from": a, "to": b, "atomics": atomics, **link})
        devices = [{"name": "GPU of a pasted table", **device} for device in self.devices]
        head = {"format": FORMAT, "version": 2, "vendor": self.vendor}
        return {**head, "devices": devices, "links": links}
