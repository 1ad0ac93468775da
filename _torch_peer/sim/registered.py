"""The stand-in for a device type with no vendor here: a package that announces a back end."""

from pathlib import Path

from _torch_peer.describe import machine_file
from _torch_peer.describe.machine_file import Machine
from _torch_peer.drivers import plugins
from _torch_peer.model.topology import Device, Link
from _torch_peer.support import settings

_FILE = "registered.json"


def install(folder: Path, machine: Machine) -> Path:
    """Returns the folder to put on Python's path."""
    (folder / _FILE).write_text(machine_file.dump(machine))
    package = folder / "packages/torch_peer_simulated-0.dist-info"
    package.mkdir(parents=True, exist_ok=True)
    (package / "METADATA").write_text("Name: torch_peer_simulated\nVersion: 0\n")
    entry = f"{machine.topology.device_type} = {__name__}:{Replay.__name__}"
    (package / "entry_points.txt").write_text(f"[{plugins.GROUP}]\n{entry}\n", "utf-8")
    return package.parent


class Replay:
    def __init__(self) -> None:
        data = Path(settings.simulation() or "", _FILE).read_bytes()
        self._machine = machine_file.parse(data).topology
        if any(link.atomics is not None for link in self._links_with_access()):
            self.supports_peer_atomics = lambda a, b: bool(self._machine.link(a, b).atomics)

    def _links_with_access(self) -> list[Link]:
        return [link for link in self._machine.links().values() if link.access]

    def device_count(self) -> int:
        return len(self._machine.devices)

    def can_device_access_peer(self, device: int, peer: int) -> bool:
        return self._machine.link(device, peer).access

    def get_device_properties(self, device: int) -> Device:
        return self._machine.devices[device]
