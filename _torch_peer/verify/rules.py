"""The rules for verdicts. Every entry point that tests or vetoes goes through this module.

1. Only evidence vetoes: `cause_of`, `RULES`, `patience` and `after_test`.
2. Evidence is never lost: `live_fault` and `standing`.
3. Untested is never silent: `permits` and `warn_untested`.
4. A timeout is the whole call's: a `Request` has one deadline, which bounds every wait.
5. Touch only the GPUs that were asked about: a test gets pairs, and starts helpers for no others.
"""

import enum
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from ..deadline import Deadline, check_timeout
from ..errors import (
    DeadlineError,
    ErrorKind,
    HelperKilledError,
    NoHelperError,
    PeerError,
    StalledError,
    WrongBytesError,
    kind_of,
)
from ..log import warn
from ..verdicts import LARGE_CHECK, Status, Verdict

AnyPair = TypeVar("AnyPair")

TIMEOUT_VARIABLE = "TORCH_PEER_TIMEOUT"
DEFAULT_TIMEOUT = 30.0
TEN_MINUTES = 600.0


class Cause(str, enum.Enum):
    PASSED = "passed"
    #: The checks that could run passed, and others could not.
    PARTLY_PASSED = "partly passed"
    NO_ACCESS = "no access"
    WRONG_BYTES = "wrong bytes"
    #: Of a measurement. It is a cause of its own, so that no other finding takes its place.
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


class Finding(NamedTuple):
    """What one attempt to test one pair came to."""

    cause: Cause
    reason: str | None = None
    checks: tuple[str, ...] = ()
    #: The vendor's name for the error behind it, if any.
    error_name: str = ""
    #: On the wall clock, which other processes share.
    found_at: float = 0.0
    #: The variables under which it was found. Only a fault holds under others too.
    settings: str = ""
    #: What to try about a fault.
    advice: str = ""
    #: The key of the one GPU that it is about, if it is not about the pair.
    gpu: str = ""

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
    def from_json(fields: Iterable[object]) -> "Finding":
        cause, reason, checks, error_name, found_at, settings, advice, gpu = fields
        if not (isinstance(checks, list) and isinstance(found_at, float)):
            raise TypeError("not a finding")
        text = None if reason is None else str(reason)
        later = str(error_name), found_at, str(settings), str(advice), str(gpu)
        return Finding(Cause(cause), text, tuple(checks), *later)


#: A fault is also kept by its check, as only that check can mend it.
Slot = Cause | tuple[Cause, tuple[str, ...]]
#: The newest finding in each slot, for one pair.
History = Mapping[Slot, Finding]

NO_ACCESS = Finding(Cause.NO_ACCESS, "the driver gives no access, so there is nothing to test")
OUT_OF_TIME = Finding(Cause.OUT_OF_TIME, "the time ran out before this pair was tested")
WAITED = Finding(Cause.OUT_OF_TIME, "the time ran out while another process tested these GPUs")
UNANSWERED = Finding(
    Cause.UNANSWERED, "the time ran out before the driver answered about this pair"
)


class Remedies(NamedTuple):
    """How a caller's user gets more time, and has a mended link tested again."""

    more_time: str
    after_a_fix: str | None


BY_ARGUMENT = Remedies("raise the timeout", "pass refresh=True")
BY_VARIABLE = Remedies(f"raise {TIMEOUT_VARIABLE}", "run 'torch-peer --verify'")
BY_FLAG = Remedies("raise --timeout", None)
#: For a function that takes a timeout, and has no `refresh`.
BY_TIMEOUT_ARGUMENT = BY_VARIABLE._replace(more_time=BY_ARGUMENT.more_time)


class Request(NamedTuple):
    """One call's terms."""

    deadline: Deadline
    began: float
    #: Whether to test again what has been tested.
    refresh: bool = False
    #: Whether to test again a hang or an error that is ten minutes old.
    retries_faults: bool = True
    #: Whether the caller asks again and again, and so must not repeat a test that could not run.
    is_repeated: bool = False
    #: Whether no job is about to start, so that a context may take an exclusive GPU.
    may_take_exclusive: bool = False
    progress: Callable[[int, int], None] | None = None

    @staticmethod
    def within(deadline: Deadline) -> "Request":
        return Request(deadline, time.time())

    @staticmethod
    def by_variable() -> "Request":
        """For callers that have no argument for a timeout."""
        text = os.environ.get(TIMEOUT_VARIABLE, "").strip()
        try:
            seconds = float(text) if text else DEFAULT_TIMEOUT
        except ValueError:
            raise PeerError(
                f"{TIMEOUT_VARIABLE} must be a number of seconds, not {text!r}"
            ) from None
        return Request.within(Deadline(check_timeout(seconds, TIMEOUT_VARIABLE)))


class Pace(enum.Enum):
    """How long a step may fairly take."""

    #: Starting a process, the driver or a context: any time at all.
    START = enum.auto()
    #: It may queue behind any process's start, or behind a neighbour's work.
    SLOW = enum.auto()
    #: As slow, but other checks can run without it, and so need time left.
    OPTIONAL = enum.auto()
    #: Moving a few bytes with an engine that has just been seen to work.
    QUICK = enum.auto()


def patience(pace: Pace, timeout: float, own_transfer: float = 0.0) -> float:
    """Seconds until a step counts as stuck. `own_transfer` is what one took within the GPU."""
    if pace is Pace.START:
        return math.inf
    if pace is Pace.OPTIONAL:
        return timeout / 2
    if pace is Pace.SLOW:
        return max(20.0, timeout / 4)
    # Long enough to be evidence under any timeout, and short enough to leave time for the rest.
    return min(max(timeout / 6, 1.5), 20.0) + 2 * own_transfer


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


def passed(checks: tuple[str, ...], broken_engines: Mapping[str, str]) -> Finding:
    """Of a pair whose checks all passed. `broken_engines` says why others could not run."""
    if not broken_engines:
        return Finding(Cause.PASSED, None, checks)
    missing = "; ".join(broken_engines.values())
    reason = f"the checks that could run passed, but not all could: {missing}"
    return Finding(Cause.PARTLY_PASSED, reason, checks)


def after_test(findings: Mapping[AnyPair, Finding], began: float) -> dict[AnyPair, Finding]:
    """The findings that change because other pairs hung in the same test."""
    if not any(f.cause is Cause.HUNG and f.found_at >= began for f in findings.values()):
        return {}
    crowded = Finding(Cause.CROWDED_OUT, "other pairs hung, which left no time to test this one")
    return {pair: crowded for pair, f in findings.items() if f.rule.needs_more_time}


def slots_of(finding: Finding) -> tuple[Slot, ...]:
    cause = finding.cause
    return (cause, (cause, finding.checks)) if finding.is_fault else (cause,)


def live_fault(history: History) -> Finding | None:
    """Only a later pass of the check that failed ends a fault. Corruption comes first."""
    if _FAULTS.isdisjoint(history):
        return None

    def is_mended(fault: Finding) -> bool:
        if fault.is_of_measurement:
            return history.get(Cause.LARGE_PASSED, OUT_OF_TIME).found_at > fault.found_at
        whole, part = (
            history.get(cause, OUT_OF_TIME) for cause in (Cause.PASSED, Cause.PARTLY_PASSED)
        )
        was_repeated = bool(fault.checks) and fault.checks[-1] in part.checks
        return whole.found_at > fault.found_at or (was_repeated and part.found_at > fault.found_at)

    faults = [found for found in history.values() if found.is_fault and not is_mended(found)]
    return max(faults, key=lambda fault: (fault.rule.trusted_for, fault.found_at), default=None)


def _newest(history: History) -> Finding:
    """A measurement that passes only ends a fault. It is not a transfer test."""
    findings = (finding for finding in history.values() if finding.cause is not Cause.LARGE_PASSED)
    return max(findings, key=lambda finding: finding.found_at, default=OUT_OF_TIME)


def may_veto(history: History) -> bool:
    """Whether some request could now be answered no."""
    if _VETOES.isdisjoint(history):
        return False
    return _newest(history).cause is Cause.CROWDED_OUT or live_fault(history) is not None


def standing(history: History, request: Request, now: float, others_hang: bool) -> Finding | None:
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
    evidence = [finding for finding in history.values() if finding.rule.trusted_for]
    latest = max(evidence, key=lambda finding: finding.found_at, default=None)
    if latest and latest.cause is Cause.PASSED:
        return latest
    crowded = history.get(Cause.CROWDED_OUT)
    is_recent = crowded and crowded.found_at > now - TEN_MINUTES
    return crowded if is_recent and others_hang and request.is_repeated else None


def verdict_of(finding: Finding, remedies: Remedies) -> Verdict:
    reason = f"{finding.reason}. To try: {finding.advice}" if finding.advice else finding.reason
    if finding.rule.needs_more_time:
        reason = f"{reason}: {remedies.more_time}"
    elif finding.is_fault and finding.is_of_measurement:
        reason = f"{reason}. This verdict is cached: after a fix, run 'torch-peer --measure'"
    elif finding.is_fault and remedies.after_a_fix:
        reason = f"{reason}. This verdict is cached: after a fix, {remedies.after_a_fix}"
    return Verdict(finding.rule.status, reason, finding.checks)


def permits(findings: Iterable[Finding], remedies: Remedies) -> bool:
    """Whether to answer yes for all of these pairs together."""
    findings = list(findings)
    if any(finding.rule.vetoes or finding.cause is Cause.NO_ACCESS for finding in findings):
        return False
    for finding in findings:
        if finding.cause is Cause.UNANSWERED:  # there is no word of the driver's to rest on
            raise DeadlineError(verdict_of(finding, remedies).reason)
    warn_untested(findings, remedies, "peer access rests on the driver's word")
    return True


_warned: set[str] = set()


def warn_untested(findings: Iterable[Finding], remedies: Remedies, consequence: str) -> None:
    """One warning for a call, and none that the process has had already."""
    untested = [finding for finding in findings if finding.is_untested and not finding.rule.vetoes]
    reasons = dict.fromkeys(str(verdict_of(finding, remedies).reason) for finding in untested)
    new = [f"{consequence}, as it could not be tested: {reason}" for reason in reasons]
    new = [message for message in new if message not in _warned]
    if new:
        others = f" (and {len(new) - 1} more reasons)" if len(new) > 1 else ""
        warn(new[0] + others)
        _warned.update(new)
