"""Lays JSON out for people to read, edit and compare."""

import json
from collections.abc import Mapping


def one_per_line(document: Mapping[str, object]) -> str:
    """Returns JSON with a line for each field, and for each item of a field that is a list."""
    lines = [f'  "{name}": {_field_text(value)}' for name, value in document.items()]
    return "{\n" + ",\n".join(lines) + "\n}"


def _field_text(value: object) -> str:
    if not isinstance(value, list):
        return json.dumps(value)
    lines = [f"\n    {json.dumps(item)}" for item in value]
    return "[" + ",".join(lines) + "\n  ]"
