"""Lists of numbers as Linux writes those of CPUs: "0-3,8"."""

from collections.abc import Iterable

#: It bounds what a list can expand to.
PATTERN = r"[0-9]{1,4}(-[0-9]{1,4})?(,[0-9]{1,4}(-[0-9]{1,4})?){0,4095}"


def as_text(numbers: Iterable[int]) -> str:
    given = set(numbers)
    starts = sorted(n for n in given if n - 1 not in given)
    ends = sorted(n for n in given if n + 1 not in given)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))


def from_text(text: str) -> tuple[int, ...]:
    """The text must match `PATTERN`."""
    bits = 0
    for first, _, last in (part.partition("-") for part in text.split(",")):
        low, high = sorted((int(first), int(last or first)))
        bits |= (2 << high) - (1 << low)
    return tuple(n for n, bit in enumerate(reversed(f"{bits:b}")) if bit == "1")
