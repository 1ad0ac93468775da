"""The variable that leaves only some devices visible."""

from collections.abc import Sequence

from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import PeerError
from _torch_peer.model.topology import Topology


def mask_line(backend: Backend, topology: Topology, indices: Sequence[int]) -> str:
    """Returns the VARIABLE=value that leaves exactly these devices visible.

    Raises:
        PeerError: if no variable can do so.
    """
    if not isinstance(backend, NativeBackend):
        raise PeerError(f"no variable is known that hides the devices of {backend.source}")
    handles = [backend.handles[index] for index in indices]
    devices = [topology.device(index) for index in indices]
    variable, value = backend.vendor.masking.mask_for(handles, devices)
    return f"{variable}={value}"
