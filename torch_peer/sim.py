"""Runs programs on simulated GPUs, and tells them what the simulated drivers did."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from _torch_peer.errors import PeerError
from _torch_peer.support.settings import simulation

__all__ = ["Event", "events", "run"]


class Event(NamedTuple):
    """Something that a stand-in library did. docs/simulator.md lists the names."""

    pid: int
    name: str
    #: Positions in the machine file, whatever the masks say.
    devices: tuple[int, ...]


def run(
    machine: "str | os.PathLike[str] | Mapping[str, Any]",
    command: "Sequence[str | os.PathLike[str]]",
) -> int:
    """Runs a command on a simulated machine, as ``torch-peer simulate`` does.

    Args:
        machine: a shipped name, the path of a machine file or a pasted table, or a file's fields.
        command: the program and its arguments.

    Returns:
        The command's exit status, or 128 plus the signal that killed it.
    """
    from _torch_peer.sim import launch, machines

    if isinstance(command, (str, bytes)) or not isinstance(command, Sequence):
        raise TypeError(f"command must be a list, such as ['python', 'x.py'], not {command!r:.120}")
    if not command:
        raise PeerError("command is empty: it needs a program to run")
    return launch.run(machines.load(machine), [os.fspath(word) for word in command])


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
