"""What a health check can find. Programs act on the codes, so none may change its meaning."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from _torch_peer.support.arguments import Pair

Severity = Literal["fault", "inconclusive", "note"]

#: In the order of a report.
SEVERITIES: dict[str, Severity] = {
    "gpu_lost": "fault",
    "transfer_corrupt": "fault",
    "transfer_failed": "fault",
    "transfer_hung": "fault",
    "fabric_failed": "fault",
    "fabric_degraded": "fault",
    "links_down": "fault",
    "fell_back_to_pcie": "fault",
    "fast_link_no_access": "fault",
    "pcie_narrow": "fault",
    "below_nominal": "fault",
    "below_like_pairs": "fault",
    "slower_than_host": "fault",
    "errors_rising": "fault",
    "unexpected_gpus": "fault",
    "unexpected_link": "fault",
    "unexpected_access": "fault",
    "unexpected_pcie": "fault",
    "unexpected_fabric": "fault",
    "unread": "inconclusive",
    "untested": "inconclusive",
    "unmeasured": "inconclusive",
    "fabric_pending": "inconclusive",
    "masked_gpu_lost": "note",
    "pcie_below_maximum": "note",
    "host_path_faster": "note",
    "fabric_handles": "note",
    "isolated": "note",
    "peer_limit": "note",
    "nccl_setting_ignored": "note",
}


class Finding(NamedTuple):
    code: str
    evidence: str
    remedy: str
    devices: tuple[int, ...] = ()
    #: Where it is about links, and not about the devices themselves.
    pairs: tuple[Pair, ...] = ()

    @property
    def severity(self) -> Severity:
        return SEVERITIES[self.code]


def of_pair(code: str, evidence: str, remedy: str, pair: Pair) -> Finding:
    return Finding(code, evidence, remedy, pair, (pair,))


def merged(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Those that say the same become one."""
    alike: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in findings:
        alike.setdefault(finding[:3], []).append(finding)
    order = list(SEVERITIES)
    for words, group in sorted(alike.items(), key=lambda item: order.index(item[0][0])):
        devices = {device for finding in group for device in finding.devices}
        pairs = {pair for finding in group for pair in finding.pairs}
        yield Finding(*words, tuple(sorted(devices)), tuple(sorted(pairs)))
