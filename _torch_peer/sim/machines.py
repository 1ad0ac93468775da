"""Finds a machine by its shipped name, its path or its fields."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from _torch_peer.describe import machine_file
from _torch_peer.describe.fields import suggestion
from _torch_peer.describe.machine_file import Machine
from _torch_peer.errors import MachineFileError
from _torch_peer.sim import stand_ins

SHIPPED = Path(__file__).with_name("shipped")

# What a dict may leave out. Such a dict keeps its meaning when the format gets a new version.
_HEAD = {"format": machine_file.FORMAT, "version": 2}

MachineLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.json"))


def load(machine: MachineLike) -> Machine:
    """A file may hold a pasted table. What is assumed about one goes to standard error."""
    if isinstance(machine, Mapping):
        try:
            return parse(json.dumps({**_HEAD, **machine}).encode())
        except (TypeError, ValueError) as error:
            raise MachineFileError(f"the machine is not made of JSON values: {error}") from None
    if not isinstance(machine, (str, os.PathLike)):
        raise TypeError(f"a machine must be a shipped name, a path or a dict, not {machine!r:.120}")
    return load_file(os.fspath(machine), _parse_file_or_table)


def load_standard_input() -> Machine:
    with _errors_named("standard input"), open(0, "rb", closefd=False) as file:
        return _parse_file_or_table(file.read(machine_file.MAX_BYTES + 1))


def load_file(name_or_path: str, parser: Callable[[bytes], Machine]) -> Machine:
    path = SHIPPED / f"{name_or_path}.json" if name_or_path in shipped_names() else name_or_path
    with _errors_named(name_or_path), open(path, "rb") as file:
        return parser(file.read(machine_file.MAX_BYTES + 1))


@contextmanager
def _errors_named(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        problem = f"is neither a file nor a shipped machine: {suggestion(name, shipped_names())}"
        raise MachineFileError(f"{name!r} {problem}") from None
    except OSError as error:
        raise MachineFileError(f"cannot read {name!r:.200}: {error.strerror}") from None
    except MachineFileError as error:
        raise MachineFileError(f"{name}: {error}") from None


def _parse_file_or_table(data: bytes) -> Machine:
    if not data.strip():
        raise MachineFileError("it is empty")
    try:
        return parse(data)
    except MachineFileError as error:
        if len(data) > machine_file.MAX_BYTES:
            raise
        from _torch_peer.sim import pasted

        reading = pasted.read(data)
        if reading is None and b"{" not in data[:40]:
            raise MachineFileError(f"{error}. Nor has it a table of {pasted.TOOLS}") from None
        if reading is None:
            raise
    machine = parse(json.dumps(reading.document()).encode())
    made_up = "names, UUIDs and rates are made up, and atomics default to fast links only"
    for note in (*reading.notes, made_up):
        print(f"torch-peer: {note}", file=sys.stderr)
    return machine


def parse(data: bytes) -> Machine:
    """A machine that the stand-ins can be."""
    machine = machine_file.parse(data)
    for position, call in enumerate(machine.simulation.get("calls", [])):
        wanted, functions = call["function"], stand_ins.functions()
        is_prefix = wanted.endswith("*") and any(f.startswith(wanted[:-1]) for f in functions)
        if wanted not in functions and not is_prefix:
            raise MachineFileError(
                f"simulation.calls[{position}].function is {wanted!r}, which the simulator lacks: "
                + suggestion(wanted, functions)
            )
    return machine
