"""The measurement of one ordered pair, as a job for the probe."""

import os
import statistics
from collections.abc import Collection, Generator
from typing import Any, NamedTuple

from _torch_peer.drivers.interface.transfers import Transfers
from _torch_peer.errors import ErrorKind, PeerError, WrongBytesError, kind_of
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.helper.scheduler import Batch, Participant
from _torch_peer.helper.steps import Pace, Step, StepError, filling_step
from _torch_peer.model.verdicts import LARGE_CHECK
from _torch_peer.support.arguments import Pair
from _torch_peer.trials import timing_worker as worker
from _torch_peer.trials.transfers import outcome_of

_SMALL_RUN = 16, 32
_SAMPLES = 3
#: Thousands of ticks of any device's clock, and ample time to queue the small copies behind it.
_SAMPLE_SECONDS = 2e-3
_MOST_COPIES = 64


class Timing(NamedTuple):
    #: GB/s, and microseconds.
    bandwidth: float
    latency: float
    #: Of each large copy.
    size: int
    is_rough: bool
    host_bandwidth: float | None = None


class LinkTimer:
    """The accessor writes to the owner, as in NVIDIA's sample."""

    def __init__(self, set_up: Transfers, staged: Collection[Pair]) -> None:
        self._set_up = set_up
        self._staged = staged
        self._seed = int.from_bytes(os.urandom(8), "little")

    def __call__(
        self, accessor: Participant, owner: Participant
    ) -> Generator[Batch | Timing | Outcome, Any, bool]:
        pair = accessor.slot, owner.slot
        size = min(accessor.buffer_bytes, owner.buffer_bytes) // 2
        is_direct = pair not in self._staged
        try:
            timing = yield from self._measure(accessor, pair, size, is_direct)
        except StepError as failure:
            yield _outcome_of(failure)
            if not isinstance(failure.error, WrongBytesError):
                return False
            timing = None
        # The result stands, whatever becomes of the clean-up and the comparison with the host.
        is_sound = True
        try:
            if is_direct:
                yield Batch(
                    accessor, [Step("disconnecting", (worker.disconnect, pair), Pace.QUICK)]
                )
            if is_direct and timing:
                call = worker.time_staged, (*pair, [(size, 1), (size, 1)])
                ((_, seconds),) = yield Batch(accessor, [Step("copying through the host", call)])
                timing = timing._replace(
                    host_bandwidth=size / seconds / 1e9 if seconds > 0 else None
                )
        except StepError:
            is_sound = False
        if timing:
            yield timing
        return is_sound

    def _measure(
        self, gpu: Participant, pair: Pair, size: int, is_direct: bool
    ) -> Generator[Batch, Any, Timing]:
        timer = worker.time_direct if is_direct else worker.time_staged
        action = "copying large buffers " + ("over the link" if is_direct else "through the host")

        def copying(*runs: worker.Run, pace: Pace = Pace.SLOW) -> Step:
            return Step(action, (timer, (*pair, runs)), pace, is_direct)

        steps = [filling_step(gpu.key, (worker.fill_once, (gpu.slot, self._seed)))]
        if is_direct:
            crosses = self._set_up.mapping_tries_link
            steps.append(Step("connecting the GPUs", (worker.connect, pair), Pace.SLOW, crosses))
            # A hang shows here, so that the large copies may take as long as a slow link needs.
            steps.append(copying((16, 1), pace=Pace.QUICK))
        # Each time the first copy warms up, and keeps the device busy while the rest are queued.
        *_, (_, pilot) = yield Batch(gpu, [*steps, copying((size, 1), (size, 1))])
        count = min(max(round(_SAMPLE_SECONDS / max(pilot, 1e-9)), 1), _MOST_COPIES)
        sampling = copying((size, 1), *[(size, count)] * _SAMPLES, _SMALL_RUN)
        judging = Step(action, (worker.compare, (*pair, self._seed, size)))
        (_, *samples, small), _ = yield Batch(gpu, [sampling, judging])
        large, latency = statistics.median(samples) / count, small / _SMALL_RUN[1]
        if min(large, latency) <= 0:
            raise StepError(judging, PeerError("the device's clock did not advance"))
        # Each large copy costs the latency too. Without it, the rate is the same at any size.
        bandwidth = size / max(large - latency, large / 2) / 1e9
        return Timing(bandwidth, latency * 1e6, size, is_rough=latency > large / 2)


def _outcome_of(failure: StepError) -> Outcome:
    outcome, error = outcome_of(failure, (LARGE_CHECK,)), failure.error
    if outcome.cause is Cause.WRONG_BYTES:
        return outcome._replace(cause=Cause.WRONG_LARGE_BYTES)
    if kind_of(error) == ErrorKind.FULL:
        # Unlike in the transfer test, the driver may need memory of its own here.
        return Outcome(Cause.OBSTRUCTED, f"{failure}: the GPU's memory is full", gpu=outcome.gpu)
    return outcome
