"""The rules for verdicts, as data and pure functions. Whatever tests or vetoes goes by them.

- Only evidence vetoes: `cause_of`, `RULES`, `after_test` and `permits`.
- Evidence is never lost: `live_fault` and `standing`.

`explain` sees to it that no veto is silent, and a `Request`'s one deadline bounds every wait.
"""

import enum
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from _torch_peer.errors import (
    THE_GPU,
    DeadlineError,
    ErrorKind,
    HelperKilledError,
    NoHelperError,
    PeerError,
    StalledError,
    WrongBytesError,
    kind_of,
)
from _torch_peer.evidence.request import Request
from _torch_peer.model.verdicts import LARGE_CHECK, Status

AnyPair = TypeVar("AnyPair")

TEN_MINUTES = 600.0


class Cause(str, enum.Enum):
    PASSED = "passed"
    #: The checks that could run passed, and others could not.
    PARTLY_PASSED = "partly passed"
    NO_ACCESS = "no access"
    WRONG_BYTES = "wrong bytes"
    #: Of a measurement. It is a cause of its own, so that no other outcome takes its place.
    WRONG_LARGE_BYTES = "wrong large bytes"
    LARGE_PASSED = "large passed"
    LINK_ERROR = "link error"
    LOST_GPU = "lost GPU"
    HUNG = "hung"
    #: The time ran out while other pairs of the same test hung.
    CROWDED_OUT = "crowded out"
    OUT_OF_TIME = "out of time"
    #: The time ran out before the driver even said whether it gives access.
    UNANSWERED = "unanswered"
    #: Something about the GPUs kept some check from running.
    OBSTRUCTED = "obstructed"
    #: Something about this program did.
    NO_TESTER = "no tester"


class Rule(NamedTuple):
    status: Status
    vetoes: bool = False
    #: Seconds until the pair is due for another test, and zero if it is no evidence.
    trusted_for: float = 0.0
    #: Whether other processes are told. They may have more time, or helpers that start.
    is_shared: bool = True
    needs_more_time: bool = False


RULES = {
    Cause.PASSED: Rule("verified", trusted_for=math.inf),
    Cause.PARTLY_PASSED: Rule("inconclusive"),
    Cause.NO_ACCESS: Rule("unsupported", is_shared=False),
    Cause.WRONG_BYTES: Rule("corrupt", vetoes=True, trusted_for=math.inf),
    Cause.WRONG_LARGE_BYTES: Rule("corrupt", vetoes=True, trusted_for=math.inf),
    Cause.LARGE_PASSED: Rule("inconclusive"),
    Cause.LINK_ERROR: Rule("failed", vetoes=True, trusted_for=TEN_MINUTES),
    Cause.LOST_GPU: Rule("failed", vetoes=True, trusted_for=TEN_MINUTES),
    Cause.HUNG: Rule("timeout", vetoes=True, trusted_for=TEN_MINUTES),
    Cause.CROWDED_OUT: Rule("inconclusive", vetoes=True, needs_more_time=True),
    Cause.OUT_OF_TIME: Rule("inconclusive", is_shared=False, needs_more_time=True),
    Cause.UNANSWERED: Rule("inconclusive", is_shared=False, needs_more_time=True),
    Cause.OBSTRUCTED: Rule("inconclusive"),
    Cause.NO_TESTER: Rule("inconclusive", is_shared=False),
}
_VETOES = {cause for cause, rule in RULES.items() if rule.vetoes}
_FAULTS = {cause for cause in _VETOES if RULES[cause].trusted_for}


class Outcome(NamedTuple):
    """What one attempt to test one pair came to."""

    cause: Cause
    #: What happened. It may hold `THE_GPU`, so show `reason`.
    text: str | None = None
    checks: tuple[str, ...] = ()
    #: The vendor's name for the error behind it, if any.
    error_name: str = ""
    #: On the wall clock, which other processes share.
    found_at: float = 0.0
    #: The variables under which it was found. Only a fault holds under others too.
    settings: str = ""
    #: What to try about a fault.
    advice: str = ""
    #: The key of the one GPU at which it came about, if there is one.
    gpu: str = ""

    @property
    def reason(self) -> str | None:
        """What happened, with the GPU named by its key."""
        return self.calling_its_gpu(f"GPU {self.gpu}").text

    def calling_its_gpu(self, name: str) -> "Outcome":
        """The same outcome, whose reason has this name for `gpu`."""
        return self._replace(text=self.text and self.text.replace(THE_GPU, name))

    @property
    def rule(self) -> Rule:
        return RULES[self.cause]

    @property
    def is_fault(self) -> bool:
        return self.cause in _FAULTS

    @property
    def is_of_measurement(self) -> bool:
        """Whether a measurement found it. The transfer test moves too little to mend it."""
        return self.checks == (LARGE_CHECK,)

    @property
    def is_untested(self) -> bool:
        return self.rule.status == "inconclusive"

    @staticmethod
    def from_json(fields: Iterable[object]) -> "Outcome":
        cause, reason, checks, error_name, found_at, settings, advice, gpu = fields
        if not (isinstance(checks, list) and isinstance(found_at, float)):
            raise TypeError("not an outcome")
        text = None if reason is None else str(reason)
        later = str(error_name), found_at, str(settings), str(advice), str(gpu)
        return Outcome(Cause(cause), text, tuple(checks), *later)


#: A fault is also kept by its check, as only that check can mend it.
HistoryKey = Cause | tuple[Cause, tuple[str, ...]]
#: The newest outcome in each slot, for one pair.
History = Mapping[HistoryKey, Outcome]

# Stands for an outcome that a history lacks: it is older than any.
NEVER = Outcome(Cause.OUT_OF_TIME)


def cause_of(error: PeerError, crosses_link: bool) -> Cause:
    """What the failure of a step shows."""
    kind = kind_of(error)
    if isinstance(error, DeadlineError):
        return Cause.OUT_OF_TIME
    if isinstance(error, NoHelperError):
        return Cause.NO_TESTER
    if isinstance(error, WrongBytesError):
        return Cause.WRONG_BYTES
    if kind == ErrorKind.LOST:
        return Cause.LOST_GPU
    # FULL is evidence here: all memory was allocated beforehand, so the driver means a refusal.
    is_elsewhere = kind in (ErrorKind.BUSY, ErrorKind.ABSENT) or isinstance(
        error, HelperKilledError
    )
    if is_elsewhere or not crosses_link:
        return Cause.OBSTRUCTED
    return Cause.HUNG if isinstance(error, StalledError) else Cause.LINK_ERROR


def passed(checks: tuple[str, ...], broken_engines: Mapping[str, str], accessor: str) -> Outcome:
    """Of a pair whose checks all passed. `broken_engines` says why others could not run."""
    if not broken_engines:
        return Outcome(Cause.PASSED, None, checks)
    missing = "; ".join(broken_engines.values())
    reason = f"the checks that could run passed, but not all could: {missing}"
    return Outcome(Cause.PARTLY_PASSED, reason, checks, gpu=accessor)


def after_test(outcomes: Mapping[AnyPair, Outcome], began: float) -> dict[AnyPair, Outcome]:
    """The outcomes that change because other pairs hung in the same test."""
    if not any(f.cause is Cause.HUNG and f.found_at >= began for f in outcomes.values()):
        return {}
    crowded = Outcome(Cause.CROWDED_OUT, "other pairs hung, which left no time to test this one")
    return {pair: crowded for pair, f in outcomes.items() if f.rule.needs_more_time}


def history_keys(outcome: Outcome) -> tuple[HistoryKey, ...]:
    cause = outcome.cause
    return (cause, (cause, outcome.checks)) if outcome.is_fault else (cause,)


def live_fault(history: History) -> Outcome | None:
    """Only a later pass of the check that failed ends a fault. Corruption comes first."""
    if _FAULTS.isdisjoint(history):
        return None

    def is_mended(fault: Outcome) -> bool:
        if fault.is_of_measurement:
            return history.get(Cause.LARGE_PASSED, NEVER).found_at > fault.found_at
        whole, part = (history.get(cause, NEVER) for cause in (Cause.PASSED, Cause.PARTLY_PASSED))
        was_repeated = bool(fault.checks) and fault.checks[-1] in part.checks
        return whole.found_at > fault.found_at or (was_repeated and part.found_at > fault.found_at)

    faults = [found for found in history.values() if found.is_fault and not is_mended(found)]
    return max(faults, key=lambda fault: (fault.rule.trusted_for, fault.found_at), default=None)


def _newest(history: History) -> Outcome:
    """A measurement that passes only ends a fault. It is not a transfer test."""
    outcomes = (outcome for outcome in history.values() if outcome.cause is not Cause.LARGE_PASSED)
    return max(outcomes, key=lambda outcome: outcome.found_at, default=NEVER)


def may_veto(history: History) -> bool:
    """Whether some request could now be answered no."""
    if _VETOES.isdisjoint(history):
        return False
    return _newest(history).cause is Cause.CROWDED_OUT or live_fault(history) is not None


def standing(history: History, request: Request, now: float, others_hang: bool) -> Outcome | None:
    """What answers the request without a further test, if anything does."""
    if not history:
        return None
    if len(history) == 1 and Cause.PASSED in history and not request.refresh:  # the usual case
        return history[Cause.PASSED]
    fault = live_fault(history)
    newest = _newest(history)
    is_news = request.began <= newest.found_at <= now + 1 and not newest.rule.needs_more_time
    if is_news and (fault or not newest.is_fault):
        return fault or newest
    if request.refresh:
        return None
    if fault:
        is_due = newest.found_at <= now - fault.rule.trusted_for and not fault.is_of_measurement
        return None if is_due and request.retries_faults else fault
    evidence = [outcome for outcome in history.values() if outcome.rule.trusted_for]
    latest = max(evidence, key=lambda outcome: outcome.found_at, default=None)
    if latest and latest.cause is Cause.PASSED:
        return latest
    crowded = history.get(Cause.CROWDED_OUT)
    is_recent = crowded and crowded.found_at > now - TEN_MINUTES
    return crowded if is_recent and others_hang and request.is_repeated else None


def permits(outcomes: Iterable[Outcome]) -> bool:
    """Whether to answer yes for all of these pairs together."""
    return not any(each.rule.vetoes or each.cause is Cause.NO_ACCESS for each in outcomes)
