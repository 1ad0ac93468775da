"""Selects devices of this machine: it describes them, learns which pairs to avoid, and chooses."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from _torch_peer.describe.links import describe
from _torch_peer.drivers.backend import Backend
from _torch_peer.evidence import explain, known
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Outcome
from _torch_peer.model.topology import Topology
from _torch_peer.selection.choose import best_set, with_losses
from _torch_peer.support.arguments import Pair
from _torch_peer.support.deadline import Background
from _torch_peer.support.fork import unforkable


class Selection(NamedTuple):
    """The chosen devices, and what the choice rests on."""

    backend: Backend
    #: Of all the candidates.
    topology: Topology
    #: In index order.
    devices: tuple[int, ...]
    #: Those of the pairs within the set, if there was a test. The caller tells of untested ones.
    outcomes: list[Outcome]


def select_by_what_is_known(backend: Backend, among: Sequence[int], count: int) -> Selection:
    """Selects the best `count` devices, avoiding known faults. It tests nothing.

    Raises:
        NoSuchSetError: if so many do not all reach each other.
    """
    faults = known.faults(backend, among)
    return _select(backend, describe(backend, among, faults), count, faults)


def select_after_test(
    backend: Backend, among: Sequence[int], count: int, request: Request
) -> Selection:
    """Tests every pair on the terms of `request`, and selects the best `count` devices.

    Raises:
        NoSuchSetError: if so many do not all reach each other.
        DeadlineError: if the driver does not describe the devices in time.
    """
    with unforkable("an import"):  # a selection without a test needs none of this
        from _torch_peer.trials.verify import judge_pairs

    # First, since the test may use up all the time, and there is no choosing without the links.
    describing = Background(lambda: describe(backend, among))
    topology = describing.result(request.deadline, "the driver did not describe the GPUs")
    outcomes = judge_pairs(backend, list(itertools.permutations(among, 2)), request)
    return _select(backend, topology, count, outcomes)


def _select(
    backend: Backend, claims: Topology, count: int, outcomes: Mapping[Pair, Outcome]
) -> Selection:
    topology = with_losses(backend, claims, outcomes.values())
    explain.warn_of_vetoes(backend.device_type, outcomes)
    vetoed = {pair for pair, outcome in outcomes.items() if outcome.rule.vetoes}
    devices = best_set(topology, count, avoided=vetoed)
    pairs = itertools.permutations(devices, 2)
    within = [outcomes[pair] for pair in pairs if pair in outcomes]
    return Selection(backend, topology, devices, outcomes=within)
