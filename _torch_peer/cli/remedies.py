"""The sections of a report that say what is wrong, and what to do about it."""

from collections.abc import Iterable

from _torch_peer.cli.layout import Section, listed, titled, wrap
from _torch_peer.health.examine import Examination
from _torch_peer.health.findings import Finding
from _torch_peer.health.way_forward import way_forward
from _torch_peer.support import ranges


def findings(found: Iterable[Finding]) -> Section:
    """Lists each finding with its evidence and its remedy."""
    lines = []
    for finding in found:
        heading = f"{finding.severity} {finding.code}"
        if finding.pairs:
            heading += f": pairs {listed(finding.pairs)}"
        elif finding.devices:
            heading += f": devices {ranges.as_text(finding.devices)}"
        lines += wrap(heading, indent=2)
        lines += wrap(finding.evidence, indent=4)
        lines += wrap(f"To try: {finding.remedy}", indent=4)
    return titled("Findings", lines)


def without_root(node: Examination) -> Section:
    """Says how a user who cannot mend a faulty node can still work on it."""
    way = way_forward(node)
    if not way.groups:
        return []
    lines = ["Without root", "  These groups have only verified pairs:"]
    for group, mask in way.groups.items():
        lines.append(f"    [{ranges.as_text(group)}]  {mask or ''}".rstrip())
    if way.nccl_setting and node.machine.vendor:
        library = node.machine.vendor.transfers.collectives.name
        lines += [
            f"  Or, to use all GPUs and keep torch's copies and {library} off the faulty pairs:",
            "    torch-peer run -- COMMAND",
            f"  For {library}, that sets {way.nccl_setting}",
        ]
    return lines
