"""What `verify_peer_access` returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from .._device import index_among
from .._errors import InvalidDeviceError

Status = Literal["verified", "unsupported", "corrupt", "failed", "timeout", "inconclusive"]

FAULTY = ("corrupt", "failed", "timeout")


@dataclass(frozen=True)
class Verdict:
    """The outcome for one ordered pair."""

    status: Status
    #: The failing step and what to try. None when verified.
    reason: str | None = None
    #: The checks that ran, in order. After a fault, the last is the one that found it.
    checks: tuple[str, ...] = ()


OUT_OF_TIME = Verdict(
    "inconclusive", "the time ran out before this pair was tested: raise the timeout"
)


def vetoes(verdict: Verdict) -> bool:
    """Whether to answer no. The time usually runs out because other pairs hang, so that counts."""
    return verdict.status in FAULTY or verdict == OUT_OF_TIME


class Verification:
    """A verdict for each ordered pair: ``result[a, b]``. Iterating gives the pairs."""

    def __init__(
        self,
        device_type: str | None,
        indices: tuple[int, ...],
        verdicts: Mapping[tuple[int, int], Verdict],
    ) -> None:
        self._device_type = device_type
        self._indices = indices
        self._verdicts = dict(sorted(verdicts.items()))

    @property
    def ok(self) -> bool:
        """Whether every ordered pair is verified."""
        return all(verdict.status == "verified" for verdict in self._verdicts.values())

    def __bool__(self) -> bool:
        # Otherwise `if verify_peer_access():` would pass on a faulty machine.
        return self.ok

    def __getitem__(self, pair: tuple[object, object]) -> Verdict:
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise TypeError(f"index a Verification by two devices, as in [0, 1], not {pair!r:.120}")
        a, b = (index_among(device, self._device_type, self._indices) for device in pair)
        if a == b:
            raise InvalidDeviceError(f"a device is not tested against itself, as [{a}, {b}] asks")
        return self._verdicts[a, b]

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self._verdicts)

    def __repr__(self) -> str:
        statuses = [verdict.status for verdict in self._verdicts.values()]
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))
        return f"<Verification: {counts or 'no pairs'}>"
