"""For programs that run under ``torch-peer simulate``."""

import os
from typing import NamedTuple

from _torch_peer.errors import PeerError
from _torch_peer.host import simulation

__all__ = ["Event", "events"]


class Event(NamedTuple):
    """Something that a stand-in library did. docs/simulator.md lists the names."""

    pid: int
    name: str
    #: Positions in the machine file, whatever the masks say.
    devices: tuple[int, ...]


def events() -> list[Event]:
    """What every process of this simulation has initialised, created and enabled, in order."""
    folder = simulation()
    if folder is None:
        raise PeerError("this is not a simulation: run it under 'torch-peer simulate'")
    with open(os.path.join(folder, "events")) as log:
        lines = [line.split() for line in log if line.endswith("\n")]
    return [
        Event(int(pid), name, tuple(int(device) for device in devices if device != "-1"))
        for pid, name, *devices in lines
    ]
