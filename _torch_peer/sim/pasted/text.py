"""Undoes what terminals, Markdown and editors do to a table's text."""

import json
import re
from typing import NamedTuple

_NEWLINE = re.compile(r"\r*\n|\r")
#: A newline in HTML, or in a string of a log.
_SPELT_NEWLINE = re.compile(r"<br ?/?>|(?:\\r)?\\n")
_TERMINAL_ESCAPE = re.compile(
    r"\x1b\][^\x07\x1b]{0,999}(?:\x07|\x1b\\)|\x1b\[[0-9;?]*[A-Za-z]"
    # A colour whose escape character was spelt out, replaced or dropped.
    r"|(?:\^\[|\\(?:e|033|x1[bB]|u001[bB])|[\ufffd\u241b\u2190])?\[[0-9;]{0,20}m"
)
#: Characters of no width, and the backslashes that Markdown puts before its own signs.
_INVISIBLE = re.compile(r"[\u200b-\u200d\u2060\ufeff]|\\(?=[*_\[\]])")
#: Borders, markup and spelt-out spaces.
_SEPARATOR = re.compile(r"[|`\u2502]|&nbsp;|\\t|</?(?:pre|code)>|\*\*(?!\*)")
_BLANK_OR_RULE = re.compile(r"[-+:>~\s]*")


class Line(NamedTuple):
    """One line of the input, with single spaces between its words."""

    #: From 1, for messages.
    number: int
    text: str
    #: Whether the input ends within it, so that its last word may be cut.
    is_unfinished: bool


def clean_lines(data: bytes) -> list[Line]:
    """Returns the lines of the input, without those that are blank, or only a rule or a fence."""
    # In the encodings of a machine file: PowerShell's `>` writes UTF-16. A table is ASCII, so
    # it does not matter what becomes of the rest of a report.
    raw_lines = _NEWLINE.split(data.decode(json.detect_encoding(data), "replace"))
    lines = []
    for number, raw_line in enumerate(raw_lines, start=1):
        parts = _SPELT_NEWLINE.split(raw_line)
        for position, part in enumerate(parts, start=1):
            text = _without_markup(part)
            if _BLANK_OR_RULE.fullmatch(text):
                continue
            is_last = number == len(raw_lines) and position == len(parts)
            is_unfinished = is_last and not text[-1].isspace()
            lines.append(Line(number, " ".join(text.split()), is_unfinished))
    return lines


def _without_markup(text: str) -> str:
    text = _TERMINAL_ESCAPE.sub("", text)
    text = _INVISIBLE.sub("", text)
    return _SEPARATOR.sub(" ", text)
