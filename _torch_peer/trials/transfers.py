"""The transfer test of one ordered pair, as a job for the probe."""

import itertools
import os
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from _torch_peer.drivers.interface.transfers import Transfers
from _torch_peer.errors import DriverError, ErrorKind, StalledError, WrongBytesError
from _torch_peer.evidence.rules import Cause, Outcome, cause_of, passed
from _torch_peer.helper import worker
from _torch_peer.helper.scheduler import Batch, Participant
from _torch_peer.helper.steps import Pace, Step, StepError, filling_step
from _torch_peer.model.verdicts import LARGE_CHECK

CHECK_BYTES = 64 * 1024
#: Some links carry small copies well, and corrupt large ones.
LARGE_BYTES = 2 << 20


class Check(NamedTuple):
    name: str
    engine: str
    writes: bool
    action: str


# The driver may stage a copy through the host. It cannot do that for a kernel.
CHECKS = (
    Check("copy_read", "copy", False, "reading the owner's memory by copy"),
    Check("copy_write", "copy", True, "writing the owner's memory by copy"),
    Check("kernel_read", "kernel", False, "reading the owner's memory by kernel loads"),
    Check("kernel_write", "kernel", True, "writing the owner's memory by kernel stores"),
)
_LARGE_ACTION = "writing 2 MiB of the owner's memory by copy"

# Each check has a part of the buffer. The large copy's source and target follow those.
_LARGE_SOURCE = CHECK_BYTES * len(CHECKS)
_LARGE_TARGET = _LARGE_SOURCE + LARGE_BYTES
BUFFER_BYTES = _LARGE_TARGET + LARGE_BYTES


class _Planned(NamedTuple):
    """A step, the GPU whose helper runs it, and the checks that have begun once it has."""

    gpu: Participant
    step: Step
    checks: tuple[str, ...] = ()


def outcome_of(failure: StepError, checks: tuple[str, ...] = ()) -> Outcome:
    error, crosses_link = failure.error, failure.step.crosses_link
    reason, name = str(failure), ""
    if isinstance(error, DriverError):
        name = error.name
        if error.kind == ErrorKind.FULL and crosses_link:
            reason += ", though both buffers were already allocated"
    return Outcome(cause_of(error, crosses_link), reason, checks, name, gpu=failure.step.gpu)


class TransferTest:
    def __init__(self, set_up: Transfers) -> None:
        self._set_up = set_up
        self._seed = int.from_bytes(os.urandom(8), "little")
        # Each check gets a pattern that no buffer has held, so stale bytes cannot pass.
        self._starts = itertools.cycle(range(worker.PATTERNS))

    def __call__(
        self, accessor: Participant, owner: Participant
    ) -> Generator[Batch | Outcome, Any, bool]:
        checks = [check for check in CHECKS if check.engine in self._set_up.engines]
        checks = [check for check in checks if check.engine not in accessor.broken_engines]
        patterns = [(self._seed, next(self._starts), CHECK_BYTES) for _ in checks]
        owners_host = accessor if self._set_up.in_one_process else owner
        plan: list[_Planned] = []
        try:
            steps = [owner.preparation] if owners_host is accessor else []
            steps.append(_filling(owner, patterns, [check.writes for check in checks]))
            steps.append(Step("sharing the owner's memory", (worker.share, (owner.slot,))))
            *_, shared = yield Batch(owners_host, steps)
            plan = list(self._plan(accessor, owner, owners_host, shared, checks, patterns))
            for _, run in itertools.groupby(plan, key=lambda planned: planned.gpu.slot):
                batch = list(run)
                yield Batch(batch[0].gpu, [planned.step for planned in batch])
        except StepError as failure:
            begun = next((planned.checks for planned in plan if planned.step is failure.step), ())
            outcome = outcome_of(failure, begun)
            if outcome.cause is Cause.LINK_ERROR and owners_host is owner:
                outcome = (yield from _owners_death(owner)) or outcome
            yield outcome
            if not isinstance(failure.error, WrongBytesError):
                return _is_refusal(failure, begun)
        else:
            yield passed(plan[-1].checks, accessor.broken_engines, accessor.key)

        # The outcome stands, whatever becomes of our own clean-up.
        release = Step(
            "releasing the owner's memory", (worker.unmap_peer, (accessor.slot,)), Pace.QUICK
        )
        try:
            yield Batch(accessor, [release])
        except StepError:
            return False
        return True

    def _plan(
        self,
        accessor: Participant,
        owner: Participant,
        owners_host: Participant,
        shared: bytes,
        checks: Sequence[Check],
        patterns: Sequence[worker.Pattern],
    ) -> Iterator[_Planned]:
        yield _Planned(accessor, _filling(accessor, patterns, [not c.writes for c in checks]))
        begun: tuple[str, ...] = (self._set_up.map_check,)
        mapping = worker.map_peer, (accessor.slot, shared)
        yield _Planned(
            accessor,
            Step(self._set_up.map_action, mapping, Pace.SLOW, self._set_up.mapping_tries_link),
            begun,
        )
        for part, (check, pattern) in enumerate(zip(checks, patterns, strict=True)):
            begun += (check.name,)
            offset = part * CHECK_BYTES
            move = worker.transfer, (accessor.slot, check.engine, check.writes, offset, CHECK_BYTES)
            yield _Planned(accessor, Step(check.action, move, Pace.QUICK, True), begun)
            host, target = (owners_host, owner) if check.writes else (accessor, accessor)
            judge = worker.compare, (target.slot, offset, pattern)
            yield _Planned(host, Step(check.action, judge), begun)
        if "copy" not in accessor.broken_engines:
            yield from self._plan_large_copy(accessor, owner, owners_host, begun)

    def _plan_large_copy(
        self,
        accessor: Participant,
        owner: Participant,
        owners_host: Participant,
        begun: tuple[str, ...],
    ) -> Iterator[_Planned]:
        """Each accessor has one pattern for all its owners, so nothing is filled for each pair.

        A target has held only other accessors' patterns, so stale bytes cannot pass.
        """
        pattern = self._seed + 1, accessor.slot, LARGE_BYTES
        fill = worker.fill_once, (accessor.slot, pattern, _LARGE_SOURCE)
        yield _Planned(accessor, filling_step(accessor.key, fill), begun)
        begun += (LARGE_CHECK,)
        move = worker.send, (accessor.slot, _LARGE_SOURCE, _LARGE_TARGET, LARGE_BYTES)
        yield _Planned(accessor, Step(_LARGE_ACTION, move, Pace.QUICK, True), begun)
        judge = worker.compare, (owner.slot, _LARGE_TARGET, pattern)
        yield _Planned(owners_host, Step(_LARGE_ACTION, judge), begun)


def _filling(
    gpu: Participant, patterns: Sequence[worker.Pattern], is_target: Sequence[bool]
) -> Step:
    """A target starts as the inverse of what it should receive."""
    parts = list(zip(patterns, is_target, strict=True))
    return filling_step(gpu.key, (worker.fill, (gpu.slot, parts)))


def _owners_death(owner: Participant) -> Generator[Batch, Any, Outcome | None]:
    """Memory whose process has ended cannot be reached over the best of links."""
    try:
        yield Batch(owner, [Step("asking the owner's helper", (worker.ping, ()), Pace.QUICK)])
    except StepError as failure:
        outcome = outcome_of(failure)
        is_late = outcome.cause is Cause.OUT_OF_TIME or isinstance(failure.error, StalledError)
        return None if is_late else outcome
    return None


def _is_refusal(failure: StepError, begun: Sequence[str]) -> bool:
    """Whether the driver turned a call down before any byte moved, which spoils no context."""
    moved_bytes = any(check.name in begun for check in CHECKS)
    return isinstance(failure.error, DriverError) and not moved_bytes
