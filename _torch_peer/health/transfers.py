"""Finds pairs over which transfers failed, or could not be tested."""

from collections.abc import Iterator

from _torch_peer.evidence import explain
from _torch_peer.evidence.causes import worded_alike
from _torch_peer.evidence.rules import Cause
from _torch_peer.health import stuck
from _torch_peer.health.examine import Examination
from _torch_peer.health.findings import CHECK_AGAIN, Finding, of_pair

_CODE_OF_FAULT = {
    Cause.WRONG_BYTES: "transfer_corrupt",
    Cause.WRONG_LARGE_BYTES: "transfer_corrupt",
    Cause.LINK_ERROR: "transfer_failed",
    Cause.HUNG: "transfer_hung",
    Cause.LOST_GPU: "gpu_lost",
    Cause.BROKEN_GPU: "gpu_broken",
}
_AFTER_AN_OBSTACLE = "remove what the evidence names, or wait for idle GPUs, and check again"


def findings(node: Examination) -> Iterator[Finding]:
    """Yields a finding for each pair that is faulty, or untested for another cause than a hang."""
    machine = node.machine
    has_hang = any(outcome.cause is Cause.HUNG for outcome in node.outcomes.values())
    cost_of_hangs = _cost_of_hangs(node)
    for pair, outcome in worded_alike(machine.vendor, machine.topology, node.outcomes).items():
        if outcome.is_fault:
            evidence = str(outcome.reason)
            if outcome.cause is Cause.HUNG:
                evidence += cost_of_hangs
            remedy = outcome.advice or "read the kernel log"
            yield of_pair(_CODE_OF_FAULT[outcome.cause], evidence, remedy, pair)
        elif outcome.cause is Cause.CROWDED_OUT and has_hang:
            continue
        elif what_stuck := stuck.account_for(node, node.outcomes[pair]):
            yield of_pair("untested", what_stuck, CHECK_AGAIN, pair)
        elif outcome.is_untested:
            verdict = explain.verdict_of(outcome, explain.BY_FLAG)
            remedy = CHECK_AGAIN if outcome.rule.needs_more_time else _AFTER_AN_OBSTACLE
            yield of_pair("untested", str(verdict.reason), remedy, pair)


def has_hung_query(node: Examination) -> bool:
    """Whether the driver hung when it was asked about a pair, which a description also asks."""
    return any(each.cause is Cause.HUNG and not each.checks for each in node.outcomes.values())


def _cost_of_hangs(node: Examination) -> str:
    """Returns the end of a hang's evidence: what could not be looked at because of it."""
    cost = ""
    crowded_out = sum(outcome.cause is Cause.CROWDED_OUT for outcome in node.outcomes.values())
    if crowded_out:
        cost += f"; that left no time to test {crowded_out} of the other pairs"
    if node.why_undescribed and has_hung_query(node):
        cost += f"; {node.why_undescribed}"
    return cost
