"""The terms on which one call wants pairs judged."""

import time
from collections.abc import Callable
from typing import NamedTuple

from _torch_peer.support import settings
from _torch_peer.support.deadline import Deadline


class Request(NamedTuple):
    """One call's terms."""

    deadline: Deadline
    began: float
    #: Whether to test again what has been tested.
    refresh: bool = False
    #: Whether to test again a hang or an error that is ten minutes old.
    retries_faults: bool = True
    #: Whether the caller asks again and again, and so must not repeat a test that could not run.
    is_repeated: bool = False
    #: Whether no job is about to start, so that a context may take an exclusive GPU.
    may_take_exclusive: bool = False
    progress: Callable[[int, int], None] | None = None

    @staticmethod
    def within(deadline: Deadline) -> "Request":
        return Request(deadline, time.time())

    @staticmethod
    def by_variable() -> "Request":
        """For callers that have no argument for a timeout."""
        return Request.within(Deadline(settings.timeout()))
