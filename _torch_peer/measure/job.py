"""The measurement of one ordered pair, as a job for the probe."""

import os
import statistics
from collections.abc import Collection, Generator
from typing import Any, NamedTuple

from ..arguments import Pair
from ..errors import ErrorKind, PeerError, WrongBytesError, kind_of
from ..vendor import TransferSetUp
from ..verdicts import LARGE_CHECK
from ..verify.probe import Batch, Gpu, Step, StepError
from ..verify.rules import Cause, Finding, Pace
from ..verify.transfers import finding_of
from . import worker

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

    def __init__(self, set_up: TransferSetUp, staged: Collection[Pair]) -> None:
        self._set_up = set_up
        self._staged = staged
        self._seed = int.from_bytes(os.urandom(8), "little")

    def __call__(self, accessor: Gpu, owner: Gpu) -> Generator[Batch | Timing | Finding, Any, bool]:
        pair = accessor.slot, owner.slot
        size = min(accessor.buffer_bytes, owner.buffer_bytes) // 2
        is_direct = pair not in self._staged
        try:
            timing = yield from self._measure(accessor, pair, size, is_direct)
        except StepError as failure:
            yield _finding_of(failure)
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
        self, gpu: Gpu, pair: Pair, size: int, is_direct: bool
    ) -> Generator[Batch, Any, Timing]:
        timer = worker.time_direct if is_direct else worker.time_staged
        action = "copying large buffers " + ("over the link" if is_direct else "through the host")

        def copying(*runs: worker.Run, pace: Pace = Pace.SLOW) -> Step:
            return Step(action, (timer, (*pair, runs)), pace, is_direct)

        steps = [
            Step(f"filling the buffer of GPU {gpu.key}", (worker.fill_once, (gpu.slot, self._seed)))
        ]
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


def _finding_of(failure: StepError) -> Finding:
    finding, error = finding_of(failure, (LARGE_CHECK,)), failure.error
    if finding.cause is Cause.WRONG_BYTES:
        return finding._replace(cause=Cause.WRONG_LARGE_BYTES)
    if kind_of(error) == ErrorKind.FULL:
        # Unlike in the transfer test, the driver may need memory of its own here.
        return Finding(Cause.OBSTRUCTED, f"{failure}: the GPU's memory is full")
    return finding
