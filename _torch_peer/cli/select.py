"""torch-peer select."""

from collections.abc import Callable

from _torch_peer.cli.layout import show_progress
from _torch_peer.describe.links import describe
from _torch_peer.drivers.backend import Backend
from _torch_peer.errors import PeerError
from _torch_peer.evidence import explain, known
from _torch_peer.selection.choose import best_set, mask_line, with_losses
from _torch_peer.support.deadline import Background, Deadline


def by_what_is_known(open_backend: Callable[[], Backend], count: int, timeout: float) -> str:
    def line() -> str:
        backend = open_backend()
        indices = range(backend.device_count())
        faults = known.faults(backend, indices)
        machine = with_losses(backend, describe(backend, indices, faults), faults.values())
        explain.warn_of_vetoes(backend.device_type, faults)
        return mask_line(backend, machine, best_set(machine, count, faults))

    return Background(line).result(Deadline(timeout))


def by_test(
    open_backend: Callable[[], Backend], count: int, timeout: float
) -> tuple[str, str | None]:
    """The line, and why some pair of the set is untested, if one is."""
    from _torch_peer.evidence.explain import BY_FLAG, verdict_of
    from _torch_peer.health.examine import examine

    node = examine(open_backend, timeout, True, False, show_progress)
    if node.problem:
        raise PeerError(node.problem)
    machine = node.machine.topology
    chosen = best_set(
        machine, count, {pair for pair, found in node.outcomes.items() if found.rule.vetoes}
    )
    doubts = (
        found
        for pair, found in node.outcomes.items()
        if found.is_untested and set(pair) <= set(chosen)
    )
    return mask_line(node.backend, machine, chosen), next(
        (verdict_of(found, BY_FLAG).reason for found in doubts), None
    )
