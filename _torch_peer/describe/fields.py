"""Reads JSON values, naming the field when one is wrong, and writes them for people to read."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from _torch_peer.errors import MachineFileError

#: Takes a value and the path of its field, and returns the value to keep.
Reader = Callable[[Any, str], Any]


def wrong(where: str, expected: str, value: Any) -> MachineFileError:
    containers: dict[type, str] = {list: "a list", dict: "an object"}
    shown = containers.get(type(value)) or json.dumps(value)[:80]
    return MachineFileError(f"{where or 'the file'} must be {expected}, not {shown}")


def suggestion(word: str, choices: Collection[str]) -> str:
    spellings = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word[:80].lower(), spellings, 1)
    return (
        f"did you mean {spellings[close[0]]!r}?" if close else f"choose from {', '.join(choices)}"
    )


def anything(value: Any, where: str) -> Any:
    return value


def flag(value: Any, where: str) -> Any:
    if not isinstance(value, bool):
        raise wrong(where, "true or false", value)
    return value


def integer(least: int, most: int) -> Reader:
    def read(value: Any, where: str) -> Any:
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            raise wrong(where, f"a whole number from {least} to {most}", value)
        return int(value)

    return read


def number(least: float, most: float) -> Reader:
    def read(value: Any, where: str) -> Any:
        if type(value) not in (int, float) or not least <= value <= most:
            raise wrong(where, f"a number from {least:g} to {most:g}", value)
        return float(value)

    return read


def text(pattern: str, expected: str) -> Reader:
    def read(value: Any, where: str) -> Any:
        if not isinstance(value, str) or not re.fullmatch(pattern, value):
            raise wrong(where, expected, value)
        return value

    return read


def one_of(*choices: str) -> Reader:
    return text("|".join(map(re.escape, choices)), "one of " + ", ".join(choices))


def or_null(reader: Reader) -> Reader:
    return lambda value, where: None if value is None else reader(value, where)


def list_of(reader: Reader, most: int) -> Reader:
    def read(value: Any, where: str) -> Any:
        if not isinstance(value, list):
            raise wrong(where, "a list", value)
        if len(value) > most:
            raise MachineFileError(f"{where} has {len(value)} entries, and the limit is {most}")
        return [reader(item, f"{where}[{position}]") for position, item in enumerate(value)]

    return read


def record(fields: Mapping[str, Reader], required: Collection[str] = ()) -> Reader:
    def read(value: Any, where: str) -> Any:
        if not isinstance(value, dict):
            raise wrong(where, "an object", value)
        prefix = f"{where}." if where else ""
        for name in value:
            if name not in fields:
                hint = suggestion(name, fields)
                raise MachineFileError(f"{prefix + name[:80]!r} is not a field: {hint}")
        for name in required:
            if name not in value:
                raise MachineFileError(f"{prefix}{name} is missing")
        return {name: fields[name](item, prefix + name) for name, item in value.items()}

    return read


def table(read_key: Reader, read_value: Reader, most: int) -> Reader:
    """An object whose names are data."""

    def read(value: Any, where: str) -> Any:
        if not isinstance(value, dict):
            raise wrong(where, "an object", value)
        names = list_of(read_key, most)(list(value), where)
        return {name: read_value(value[name], f"{where}[{name[:80]!r}]") for name in names}

    return read


def one_per_line(document: Mapping[str, object]) -> str:
    """A line for each field, and for each item of a field that is a list."""

    def written(value: object) -> str:
        if not isinstance(value, list):
            return json.dumps(value)
        return "[" + ",".join(f"\n    {json.dumps(item)}" for item in value) + "\n  ]"

    return "{\n" + ",\n".join(f'  "{name}": {written(v)}' for name, v in document.items()) + "\n}"
