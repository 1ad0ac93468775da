"""Gives one finding for calls that stuck in a helper, and for the pairs that then had no time."""

from collections.abc import Iterator, Sequence

from _torch_peer.errors import THE_GPU
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.health.examine import Examination
from _torch_peer.health.findings import CHECK_AGAIN, Finding

_MOST_QUOTED = 2


def account(node: Examination) -> str | None:
    """Returns the one wording for all that stuck, if anything did."""
    steps = list(dict.fromkeys(node.stuck_steps))[:_MOST_QUOTED]
    return "; or ".join(steps).replace(THE_GPU, "a GPU") or None


def account_for(node: Examination, outcome: Outcome) -> str | None:
    """Returns that wording, if this outcome is of a stuck step or of the time that one took."""
    if outcome.cause is Cause.OUT_OF_TIME or outcome.text in node.stuck_steps:
        return account(node)
    return None


def findings(node: Examination, found: Sequence[Finding]) -> Iterator[Finding]:
    """Yields a finding for what stuck, unless those `found` say what it kept from running."""
    evidence = account(node)
    if evidence and not any(finding.code in ("untested", "unmeasured") for finding in found):
        yield Finding("call_stuck", evidence, CHECK_AGAIN)
