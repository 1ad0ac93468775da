"""Finds a machine by its shipped name or its path."""

from pathlib import Path

from .. import machine_file
from ..errors import MachineFileError
from ..fields import suggestion
from ..machine_file import Machine
from . import stand_ins

SHIPPED = Path(__file__).with_name("shipped")


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.json"))


def load(name_or_path: str) -> Machine:
    names = shipped_names()
    path = SHIPPED / f"{name_or_path}.json" if name_or_path in names else name_or_path
    try:
        with open(path, "rb") as file:
            return parse(file.read(machine_file.MAX_BYTES + 1))
    except FileNotFoundError:
        problem = f"is neither a file nor a shipped machine: {suggestion(name_or_path, names)}"
        raise MachineFileError(f"{name_or_path!r} {problem}") from None
    except OSError as error:
        raise MachineFileError(f"cannot read {name_or_path!r}: {error.strerror}") from None
    except MachineFileError as error:
        raise MachineFileError(f"{name_or_path}: {error}") from None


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
