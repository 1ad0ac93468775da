"""A step is one call in a helper process, with how long it may take and what to call it."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.errors import THE_GPU, PeerError
from _torch_peer.helper import process, worker


class Pace(enum.Enum):
    """How long a step may fairly take."""

    #: Starting a process, the driver or a context: any time at all.
    START = enum.auto()
    #: It may queue behind any process's start, or behind a neighbour's work.
    SLOW = enum.auto()
    #: As slow, but other checks can run without it, and so need time left.
    OPTIONAL = enum.auto()
    #: Moving a few bytes with an engine that has just been seen to work.
    QUICK = enum.auto()


def patience(pace: Pace, timeout: float, own_transfer: float = 0.0) -> float:
    """Seconds until a step counts as stuck. `own_transfer` is what one took within the GPU."""
    if pace is Pace.START:
        return math.inf
    if pace is Pace.OPTIONAL:
        return timeout / 2
    if pace is Pace.SLOW:
        return max(20.0, timeout / 4)
    # Long enough to be evidence under any timeout, and short enough to leave time for the rest.
    return min(max(timeout / 6, 1.5), 20.0) + 2 * own_transfer


class Step(NamedTuple):
    #: What it does, for reasons.
    action: str
    call: process.Call
    pace: Pace = Pace.SLOW
    crosses_link: bool = False
    #: The key of the GPU that `THE_GPU` stands for in the action.
    gpu: str = ""


def preparation(
    slot: int, vendor: Vendor, key: str, sizes: Sequence[int], may_take_exclusive: bool = False
) -> Step:
    """Gives a GPU its context, and a buffer of the first size that fits."""
    call = worker.prepare, (slot, vendor.name, key, sizes, may_take_exclusive)
    return Step(f"preparing {THE_GPU}", call, Pace.START, gpu=key)


def engine_trial(slot: int, key: str, engine: str, pace: Pace = Pace.SLOW) -> Step:
    return Step(
        f"trying a {engine} within {THE_GPU}", (worker.try_engine, (slot, engine)), pace, gpu=key
    )


def filling_step(key: str, call: process.Call) -> Step:
    """Puts patterns in a GPU's buffer."""
    return Step(f"filling the buffer of {THE_GPU}", call, gpu=key)


class StepError(Exception):
    """Raised in a job when a step fails. The rest of its batch has not run."""

    def __init__(self, step: Step, error: PeerError) -> None:
        super().__init__(f"{step.action}: {error}")
        self.step = step
        self.error = error
