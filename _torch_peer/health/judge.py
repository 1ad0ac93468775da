"""From an examination to all of its findings."""

from _torch_peer.health import description, expected, lost, nccl, speeds, transfers
from _torch_peer.health.examine import Examination
from _torch_peer.health.findings import CHECK_AGAIN, Finding, merged
from _torch_peer.model.topology import Topology


def judge(node: Examination, known_good: Topology | None) -> list[Finding]:
    """Returns the findings, gravest first. With `known_good`, each difference from it is one."""
    found = list(transfers.findings(node))
    found += speeds.findings(node)
    if node.why_undescribed:
        found.append(Finding("unread", node.why_undescribed, CHECK_AGAIN))
    else:
        found += description.findings(node)
        if known_good:
            found += expected.findings(node, known_good)
    if node.machine.vendor:
        found += nccl.ignored_settings(node.machine.vendor)

    # All else that is wrong with a lost GPU follows from its loss.
    losses = list(lost.findings(node))
    for loss in losses:
        found = [finding for finding in found if set(finding.devices).isdisjoint(loss.devices)]
    return merged(losses + found)
