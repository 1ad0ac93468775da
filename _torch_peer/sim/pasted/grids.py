"""Finds square tables of GPUs among other text, and checks that each is whole."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from _torch_peer.describe.machine_file import MAX_DEVICES
from _torch_peer.errors import MachineFileError
from _torch_peer.sim.pasted.text import Line
from _torch_peer.support.arguments import Pair

_LABEL = re.compile(r"GPU ?\d{1,3}/\d|GPU\d{1,3}|[0-9a-fA-F]{4}(?::[0-9a-fA-F]{2}){2}\.[0-7]")
_LINK_WORDS = r"NV\d|PIX|PXB|PHB|NODE|SYS|SOC|XL|MDF|XGMI|PCIE|ENABLED"
_SELF = re.compile(r"\b(?:X|S|SELF|XGMI|PCIE)\b")
_FIRST_CELL = re.compile(
    rf" ?(?:{_LINK_WORDS}|X|OK|[CGT]?NS|SELF|DISABLED|UNKNOWN|Unknown"
    r"|True|False|N/A|\d|(?:[SUTF]|DR)\b)"
)
# The last may be cut.
_ONLY_CELLS = re.compile(r"(?:[^a-z]|True|False|Unknown)*(?:[TFU][a-z]{1,5})?")
_TWO_CELLS = re.compile(rf"(?: ?(?:(?:{_LINK_WORDS})[\d*]*|X|S|SELF|OK|[CGT]?NS)){{2}}")
_PLAIN_WORD = re.compile(r"(?<!\S)[a-z]+[.,:;?!]*(?!\S)")
# A terminal wraps a long line into a few.
_MOST_LINES_BETWEEN = 3
_CUT_ON_THE_RIGHT = "is not in the header: is the table cut on the right, or wrapped?"


class Row(NamedTuple):
    label: str
    rest: str
    line: Line

    def error(self, problem: str) -> MachineFileError:
        return MachineFileError(f"line {self.line.number}: the row of {self.label} {problem}")


class Grid(NamedTuple):
    header: Line
    #: The few lines above the header, and what is on its own line before it.
    above: str
    labels: list[str]
    #: What the header has after the GPUs.
    more_columns: str
    rows: list[Row]
    #: The position of the first line after its rows.
    end: int

    def has(self, words: str) -> bool:
        return any(re.search(words, row.rest) for row in self.rows)

    def read(self, cell: str, diagonal: str | None, both_ways: bool = True) -> "Cells":
        """`cell` and `diagonal` are patterns. Cells need no space between them."""
        self._check_rows()
        pattern, size = re.compile(f" ?({cell})"), len(self.labels)
        cells = Cells({}, [])
        for a, row in enumerate(self.rows):
            at = 0
            for b, label in enumerate(self.labels):
                if not (found := pattern.match(row.rest, at)):
                    word = row.rest[at:].split()[:1]
                    problem = f"has {word[0][:20]!r}" if word else "is cut short, with nothing"
                    raise row.error(f"{problem} under {label}, column {b + 1} of {size}")
                if diagonal and (a == b) != bool(re.fullmatch(diagonal, found[1])):
                    raise row.error(f"has {found[1]} under {label}, so a cell is lost or extra")
                cells.pairs[a, b], at = found[1], found.end()
            cells.tails.append(row.rest[at:].strip())
        for a, b in itertools.combinations(range(size), 2) if both_ways else ():
            if cells.pairs[a, b] != cells.pairs[b, a]:
                ours = f"has {cells.pairs[b, a]} under {self.labels[a]}"
                raise self.rows[b].error(f"{ours}, and the way back is {cells.pairs[a, b]}")
        for row, tail in zip(self.rows, cells.tails, strict=True):
            if not self.more_columns and pattern.match(tail) and re.match("[A-Z]", tail):
                raise row.error(f"has more cells than the header has columns, which is {size}")
        for a in range(size):
            del cells.pairs[a, a]
        return cells

    def _check_rows(self) -> None:
        if len(self.labels) > MAX_DEVICES or len(set(self.labels)) < len(self.labels):
            problem = f"the header repeats a GPU, or has more than {MAX_DEVICES}"
            raise MachineFileError(f"line {self.header.number}: {problem}")
        for label, row in itertools.zip_longest(self.labels, self.rows):
            if row is None:
                last = self.rows[-1].line if self.rows else self.header
                raise MachineFileError(
                    f"line {last.number}: the table ends before the row of {label}"
                )
            if row.label != label:
                raise row.error(
                    f"is where that of {label} belongs" if label else "is not in the header"
                )


class Cells(NamedTuple):
    pairs: dict[Pair, str]
    #: What each row has after the GPUs.
    tails: list[str]


def find_grids(lines: Sequence[Line]) -> list[Grid]:
    grids = []
    for at, line in enumerate(lines):
        run = _last_run_of_labels(line.text)
        if not run or _as_row(line):
            continue
        labels = [_spelling(label[0]) for label in run]
        rows, end = _rows_from(lines, at + 1, labels)
        rest = line.text[run[-1].end() :].strip()
        above = [*(each.text for each in lines[max(0, at - 3) : at]), line.text[: run[0].start()]]
        is_lone_header = re.match(r"(?:\S*\d\S* )*CPU Affinity", rest)
        if not rows and is_prose(rest):
            continue
        # A sentence may name one GPU. Only the table of a lone GPU has no more.
        if len(labels) > 1 or is_lone_header or [row.label for row in rows] == labels:
            grids.append(Grid(line, "\n".join(above), labels, rest, rows, end))
    return grids


def is_prose(text: str) -> bool:
    """Whether what follows a label is the rest of a sentence, and not cells or columns."""
    return bool(_PLAIN_WORD.search(text) and not _TWO_CELLS.match(text))


def stray_row(lines: Sequence[Line], grids: Sequence[Grid]) -> Row | None:
    """The first that is in no table."""
    return next(filter(_looks_like_a_row, _unplaced_rows(lines, grids)), None)


def refuse_lost_gpus(lines: Sequence[Line], grids: Sequence[Grid]) -> None:
    """A row of links for a GPU that no table has shows a cut, whatever surrounds it."""
    labels = {label for grid in grids if grid.rows for label in grid.labels}
    forms = set(map(_form_of, labels))
    for row in _unplaced_rows(lines, grids):
        has_links = re.match(_LINK_WORDS, row.rest) or _TWO_CELLS.match(row.rest)
        is_new = row.label not in labels and _form_of(row.label) in forms
        if has_links and is_new and not is_prose(row.rest):
            raise row.error(_CUT_ON_THE_RIGHT)


def _unplaced_rows(lines: Sequence[Line], grids: Sequence[Grid]) -> list[Row]:
    placed = {row for grid in grids for row in grid.rows}
    return [row for row in map(_as_row, lines) if row and row not in placed]


def _looks_like_a_row(row: Row) -> bool:
    has_cells = _SELF.search(row.rest) and re.search(f"{_LINK_WORDS}|OK|NS", row.rest)
    return bool(has_cells) and not is_prose(row.rest)


def the_same(readings: Sequence[tuple[Grid, Mapping[Pair, str]]]) -> None:
    """A report may show one table twice, or be about two machines."""
    first, pairs = readings[0]
    for grid, other in readings[1:]:
        rows = zip(first.rows, grid.rows, strict=False)
        tails_differ = first.more_columns and not all(_one_starts_other(a, b) for a, b in rows)
        if other != pairs or tails_differ:
            lines = f"lines {first.header.number} and {grid.header.number}"
            raise MachineFileError(f"the tables at {lines} differ: keep those of one machine")


def _one_starts_other(row: Row, other: Row) -> bool:
    shorter, longer = sorted((each.rest.replace(" ", "") for each in (row, other)), key=len)
    return longer.startswith(shorter)


def _last_run_of_labels(text: str) -> list[re.Match[str]]:
    run: list[re.Match[str]] = []
    for label in _LABEL.finditer(text):
        if run and label.start() > run[-1].end() + (text[run[-1].end()] == " "):
            run.clear()
        run.append(label)
    return run


def _as_row(line: Line) -> Row | None:
    """Whatever precedes the label is a quotation mark, or a log's prefix."""
    run = _last_run_of_labels(line.text)
    if len(run) != 1 or not _FIRST_CELL.match(line.text, run[0].end()):
        return None
    return Row(_spelling(run[0][0]), line.text[run[0].end() :].strip(), line)


def _rows_from(lines: Sequence[Line], start: int, labels: list[str]) -> tuple[list[Row], int]:
    rows: list[Row] = []
    end = at = start
    while at < len(lines) and at - end <= _MOST_LINES_BETWEEN:
        row = _as_row(lines[at])
        # After other text, it may be a sentence that starts with a GPU.
        is_due = row and labels[len(rows) : len(rows) + 1] == [row.label]
        is_within = len(rows) < len(labels) and at == end
        if row and (is_due or is_within or _looks_like_a_row(row)):
            rows.append(row)
            end = at + 1
        elif _LABEL.search(lines[at].text):
            if rows and at == end:
                _refuse_cut_column(lines[at], rows[-1], labels)
            break
        at += 1
    return rows, end


def _refuse_cut_column(line: Line, last: Row, labels: list[str]) -> None:
    """A table that is cut on the right goes on with rows whose own column is gone."""
    label, *more = _last_run_of_labels(line.text)
    is_aligned = label.start() == _last_run_of_labels(last.line.text)[0].start()
    row = Row(_spelling(label[0]), line.text[label.end() :], line)
    is_new = row.label not in labels and _form_of(row.label) == _form_of(last.label)
    if is_aligned and is_new and not more and _ONLY_CELLS.fullmatch(row.rest):
        raise row.error(_CUT_ON_THE_RIGHT)


def _form_of(label: str) -> str:
    """The same for all the labels that one tool prints."""
    return re.sub(r"\w", "", label)


def _spelling(label: str) -> str:
    return label.replace(" ", "") if label.startswith("GPU") else label.lower()
