"""A procedure is the steps for one ordered pair. It is a generator, so many can run side by side.

    def procedure(accessor, owner):
        try:
            (shared,) = yield Batch(owner, [sharing])  # gives the result of each step
            yield Batch(accessor, [mapping(shared), reading])
        except StepError as failure:  # raised here if a step fails or sticks
            yield ...  # the pair's result is whatever it yields that is not a Batch
            return False  # the two helpers may be spoilt, and are replaced
        yield ...
        return True

It yields its result once, and may tidy up after that.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from _torch_peer.drivers.interface.masking import Changes
from _torch_peer.helper import process
from _torch_peer.helper.steps import Step

Result = TypeVar("Result")


class Needs(NamedTuple):
    """What a procedure needs of each GPU before it starts."""

    #: Its buffer gets the first of these that there is room for.
    buffer_sizes: Sequence[int]
    #: Each is first tried within the GPU, which takes a buffer of 8 KiB or more.
    engines: Sequence[str]
    #: Whether one helper acts for all GPUs, and so for one pair at a time. Otherwise each has one.
    one_helper: bool = False


@dataclass(eq=False)
class Endpoint:
    """One end of pairs: a buffer on a GPU, and the helper that acts for it."""

    #: The GPU's.
    key: str
    #: What the worker's functions know it by.
    buffer_id: int
    #: The step that gives it a context and its buffer in whichever helper runs it.
    preparation: Step
    environment: Changes = field(default_factory=dict)
    helper: process.Helper | None = None
    buffer_bytes: int = 0
    #: Why each engine that does not work even within this GPU does not.
    broken_engines: dict[str, str] = field(default_factory=dict)
    #: What the slowest engine took to move a few bytes within this GPU.
    own_transfer_seconds: float = 0.0


class Batch(NamedTuple):
    """Steps for one endpoint's helper to run in order."""

    endpoint: Endpoint
    steps: Sequence[Step]


#: It yields batches and its result, and returns whether its helpers are fit for another pair.
Procedure = Generator[Batch | Result, Any, bool]
