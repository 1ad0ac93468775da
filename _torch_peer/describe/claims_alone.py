"""What can be said of a machine whose wiring cannot be read: its devices, and their access."""

from collections.abc import Collection

from _torch_peer.describe.machine_file import Machine
from _torch_peer.describe.snapshot import masks_in_force
from _torch_peer.drivers.backend import Backend
from _torch_peer.model.topology import Device, Link, Topology, bare_link
from _torch_peer.support import settings
from _torch_peer.support.arguments import Pair


def claims_alone(backend: Backend, faulty: Collection[Pair]) -> Machine:
    """Returns the machine with unknown links. It asks only the library that answers the query.

    The driver is not asked about the `faulty` pairs. It claims them, or they would not have been
    tested.
    """
    indices = range(backend.device_count())
    devices = []
    rows = []
    for index in indices:
        identity = backend.identity(index)
        devices.append(Device(index, identity.name, identity.uuid, identity.pci_address))
        rows.append(tuple(_link(backend, (index, peer), faulty) for peer in indices))
    no_traits = tuple(() for _ in indices)
    return Machine(
        topology=Topology(backend.device_type, tuple(devices), tuple(rows), no_traits),
        vendor=backend.vendor,
        is_simulated=settings.simulation() is not None,
        masks=masks_in_force(backend),
    )


def _link(backend: Backend, pair: Pair, faulty: Collection[Pair]) -> Link:
    device, peer = pair
    route = bare_link("same_card" if device == peer else "unknown")
    if pair in faulty or backend.can_access(device, peer):
        return route.granted(atomics=None)
    return route.refused("the driver gives no access")
