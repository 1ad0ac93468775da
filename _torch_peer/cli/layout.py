"""Tables, matrices and paragraphs for a terminal."""

import os
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from _torch_peer.cli.labels import printable
from _torch_peer.support import ranges
from _torch_peer.support.arguments import Pair

Key = TypeVar("Key")
Item = TypeVar("Item")

WIDTH = 100
GREEN, YELLOW, RED, DIM = 32, 33, 31, 2
SIMULATED = "SIMULATED: no real GPU was involved."


def page(sections: Iterable[Sequence[str]], is_simulated: bool) -> str:
    return "\n\n".join("\n".join(s) for s in ([SIMULATED] * is_simulated, *sections) if s)


def matrix(count: int, cells: Mapping[Pair, tuple[str, int]]) -> list[str]:
    width = 1 + max(4, *(len(cell) for cell, _ in cells.values()))
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    coloured = coloured and os.environ.get("TERM") != "dumb"

    def paint(cell: str, colour: int) -> str:
        return f"\x1b[{colour}m{cell:>{width}}\x1b[0m" if coloured else f"{cell:>{width}}"

    return ["   " + "".join(f"{b:>{width}}" for b in range(count))] + [
        f"{a:>3}" + "".join(paint(*cells.get((a, b), ("X", DIM))) for b in range(count))
        for a in range(count)
    ]


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first row is the heading. A column with nothing under its heading is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[(cell or "-").ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  " + "  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def listed(pairs: Iterable[Pair]) -> str:
    """Devices that have the same peers share an entry."""
    peers = grouped(pairs)
    sources = grouped((ranges.as_text(targets), a) for a, targets in peers.items())
    return "  ".join(f"{ranges.as_text(a)}->{targets}" for targets, a in sources.items())


def explained(title: str, reasons: Iterable[tuple[str, Pair]]) -> list[str]:
    """Each reason once, with its pairs."""
    lines = []
    for reason, pairs in grouped(reasons).items():
        lines += wrap(listed(pairs), 2) + wrap(reason, 4)
    return [title, *lines] if lines else []


def grouped(items: Iterable[tuple[Key, Item]]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for key, item in items:
        groups.setdefault(key, []).append(item)
    return groups


def wrap(line: str, indent: int) -> list[str]:
    margin = " " * indent
    return textwrap.wrap(
        printable(line),
        WIDTH,
        initial_indent=margin,
        subsequent_indent=margin,
        break_on_hyphens=False,
    )


def show_progress(line: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{line:40}\r", end="", file=sys.stderr, flush=True)
