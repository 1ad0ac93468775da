"""Gives one finding for calls that stuck, and for all that there was then no time to look at."""

from collections.abc import Iterator, Sequence

from _torch_peer.errors import THE_GPU
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.health.examine import Examination
from _torch_peer.health.findings import CHECK_AGAIN, Finding, merged

_MOST_QUOTED = 2
#: The joined finding takes the first of these codes that any of its parts has.
_LATE_CODES = ("untested", "unmeasured", "unread", "call_stuck")


def account(node: Examination) -> str | None:
    """Returns the one wording for all that stuck, if anything did."""
    steps = list(dict.fromkeys(node.stuck_steps))[:_MOST_QUOTED]
    return "; or ".join(steps).replace(THE_GPU, "a GPU") or None


def account_for(node: Examination, outcome: Outcome) -> str | None:
    """Returns that wording, if this outcome is of a stuck step or of the time that one took."""
    if outcome.cause is Cause.OUT_OF_TIME or outcome.text in node.stuck_steps:
        return account(node)
    return None


def is_late(node: Examination, outcome: Outcome) -> bool:
    """Whether only a stuck step or the deadline kept this outcome from being settled."""
    return outcome.rule.needs_more_time or outcome.text in node.stuck_steps


def findings(node: Examination) -> Iterator[Finding]:
    """Yields a finding for what stuck in a helper, if anything did."""
    if evidence := account(node):
        yield Finding("call_stuck", evidence, CHECK_AGAIN, is_late=True)


def with_late_ones_joined(node: Examination, found: Sequence[Finding]) -> list[Finding]:
    """Returns the findings, with the late ones as one, or within the hang that took the time."""
    kept = [finding for finding in found if not finding.is_late]
    late = [finding for finding in found if finding.is_late]
    if any(finding.code == "transfer_hung" for finding in kept):
        # A hung transfer holds up only its helper. A hung query holds up the readings too.
        readings = [finding for finding in late if finding.code == "unread"]
        cost = _pairs_missed(late)
        if readings and _has_hung_query(node):
            cost += f"; {_joined(readings).evidence}"
            readings = []
        for position, finding in enumerate(kept):
            if finding.code == "transfer_hung":
                kept[position] = finding._replace(evidence=finding.evidence + cost)
        late = readings
    return [*kept, _joined(late)] if late else kept


def _has_hung_query(node: Examination) -> bool:
    return any(each.cause is Cause.HUNG and not each.checks for each in node.outcomes.values())


def _pairs_missed(late: Sequence[Finding]) -> str:
    """Returns the end of a hang's evidence."""
    missed = []
    for code, verb in (("untested", "test"), ("unmeasured", "measure")):
        count = sum(len(finding.pairs) for finding in late if finding.code == code)
        if count:
            missed.append(f"to {verb} {count}")
    return f"; that left no time {' or '.join(missed)} of the other pairs" if missed else ""


def _joined(late: Sequence[Finding]) -> Finding:
    """It is about the devices and pairs of its own code alone, so that the code stays true."""
    code = min((finding.code for finding in late), key=_LATE_CODES.index)
    of_its_code = [finding for finding in late if finding.code == code]
    if code == "untested":  # unmeasured pairs are then mostly the same ones, so they are counted
        unmeasured = [finding for finding in late if finding.code == "unmeasured"]
        others = [finding for finding in late if finding.code != "unmeasured"]
        evidence = _quoted(others) + _pairs_missed(unmeasured)
    else:
        evidence = _quoted(late)
    (joined,) = merged(finding._replace(evidence=evidence) for finding in of_its_code)
    return joined


def _quoted(late: Sequence[Finding]) -> str:
    """Returns the first few distinct accounts under each code."""
    accounts: list[str] = []
    for code in _LATE_CODES:
        of_code = dict.fromkeys(finding.evidence for finding in late if finding.code == code)
        accounts += list(of_code)[:_MOST_QUOTED]
    return "; ".join(dict.fromkeys(accounts))
