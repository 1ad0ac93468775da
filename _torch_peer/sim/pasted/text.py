"""Undoes what terminals, Markdown and editors do to a table's text."""

import json
import re
from typing import NamedTuple

_ESCAPE = re.compile(
    r"\x1b\][^\x07\x1b]{0,999}(?:\x07|\x1b\\)|\x1b\[[0-9;?]*[A-Za-z]"
    # A colour whose escape character was spelt out, replaced or dropped.
    r"|(?:\^\[|\\(?:e|033|x1[bB]|u001[bB])|[\ufffd\u241b\u2190])?\[[0-9;]{0,20}m"
)
_INVISIBLE = re.compile(r"[\u200b-\u200d\u2060\ufeff]|\\(?=[*_\[\]])")
_SEPARATORS = re.compile(r"[|`\u2502]|&nbsp;|\\t|</?(?:pre|code)>|\*\*(?!\*)")
# In HTML, or in a string of a log.
_SPELT_NEWLINE = re.compile(r"<br ?/?>|(?:\\r)?\\n")
_RULE = re.compile(r"[-+:>~\s]*")


class Line(NamedTuple):
    number: int
    text: str
    #: Whether the input ends within it, so that its last word may be cut.
    is_unfinished: bool


def clean_lines(data: bytes) -> list[Line]:
    """Without those that are blank, or only a rule or a fence."""
    # The rest of a report may be in any encoding. A table is ASCII.
    raw = re.split(r"\r*\n|\r", data.decode(json.detect_encoding(data), "replace"))
    lines = []
    for number, whole in enumerate(raw, 1):
        parts = _SPELT_NEWLINE.split(whole)
        for part in parts:
            text = _SEPARATORS.sub(" ", _INVISIBLE.sub("", _ESCAPE.sub("", part)))
            if not _RULE.fullmatch(text):
                is_unfinished = number == len(raw) and part is parts[-1] and not text[-1].isspace()
                lines.append(Line(number, " ".join(text.split()), is_unfinished))
    return lines
