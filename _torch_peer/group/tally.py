"""The reports of consecutive ranks. Equal ones are held once, so like hosts add almost nothing."""

import json
import math
import zlib
from collections.abc import Iterable
from typing import NamedTuple


class Tally(NamedTuple):
    #: In the order of their first senders.
    texts: list[str]
    #: Each rank's position in `texts`.
    picks: list[int]
    #: The least of the numbers that the ranks sent beside their reports.
    least: float = math.inf

    @staticmethod
    def join(parts: Iterable["Tally"]) -> "Tally":
        positions: dict[str, int] = {}
        picks: list[int] = []
        least = math.inf
        for part in parts:
            moved = [positions.setdefault(text, len(positions)) for text in part.texts]
            picks += map(moved.__getitem__, part.picks)
            least = min(least, part.least)
        return Tally(list(positions), picks, least)

    def pack(self) -> bytes:
        return zlib.compress(json.dumps(self, separators=(",", ":")).encode())

    @staticmethod
    def unpack(data: bytes, count: int) -> "Tally":
        """What is not a tally of so many ranks becomes an empty text from each."""
        try:
            texts, picks, least = json.loads(zlib.decompress(data))
            if len(picks) == count and set(picks) == set(range(len(texts))):
                return Tally([str(text) for text in texts], picks, float(least))
        except (ValueError, TypeError, RecursionError, zlib.error):
            pass
        return Tally([""], [0] * count)
