"""Time limits. A call that may stick runs on a daemon thread, which is abandoned if it does."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from _torch_peer.errors import DeadlineError

Item = TypeVar("Item")
Result = TypeVar("Result")


class Deadline:
    def __init__(self, timeout: float, at: float | None = None) -> None:
        #: What the caller allowed in all. Earlier deadlines keep it, for messages and patience.
        self.timeout = timeout
        self.at = time.monotonic() + timeout if at is None else at

    def left(self) -> float:
        return max(0.0, self.at - time.monotonic())

    def at_most(self, seconds: float) -> "Deadline":
        return Deadline(self.timeout, min(self.at, time.monotonic() + seconds))

    def with_reserve(self, most: float) -> "Deadline":
        """A little earlier, to leave time for finishing."""
        return Deadline(self.timeout, self.at - min(most, self.left() / 10))


class Background(Generic[Result]):
    """A function that has started on its own thread."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self._results: list[Result] = []
        self._errors: list[BaseException] = []
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()

    def _run(self, function: Callable[[], Result]) -> None:
        try:
            self._results.append(function())
        except BaseException as error:
            self._errors.append(error)

    def is_running(self) -> bool:
        return self._thread.is_alive()

    def ends_by(self, deadline: Deadline) -> bool:
        self._thread.join(deadline.left())
        return bool(self._results or self._errors)

    def result(self, deadline: Deadline, late: str = "the GPU driver did not answer") -> Result:
        if not self.ends_by(deadline):
            raise DeadlineError(f"{late} within {deadline.timeout:g} s")
        if self._errors:
            raise self._errors[0]
        return self._results[0]


def map_within(
    function: Callable[[Item], Result], items: Sequence[Item], patience: float, deadline: Deadline
) -> tuple[dict[Item, Result], list[Item]]:
    """The results so far, and the items that stuck of their own accord. Errors are raised.

    After `patience` seconds on one item, the rest go on without it. If the next sticks as well,
    it may only be waiting for the same lock, so it is in neither list.
    """
    remaining = list(reversed(items))
    results: dict[Item, Result] = {}
    abandoned: dict[Item, Background[None]] = {}
    stuck: list[Item] = []
    current: list[tuple[Item, float]] = []
    half_time = deadline.at_most(deadline.left() / 2)

    def work() -> None:
        while remaining and deadline.left():
            item = remaining.pop()
            current[:] = [(item, time.monotonic())]
            results[item] = function(item)
            if item in abandoned:  # another thread has taken over
                return

    while remaining and deadline.left():
        current.clear()
        answered_before = len(results)
        worker = Background(work)
        while deadline.left():
            if worker.ends_by(deadline.at_most(0.1)):
                worker.result(deadline)
                break
            overdue = [item for item, began in current if time.monotonic() - began >= patience]
            if overdue:
                stuck += overdue if not abandoned or len(results) > answered_before else []
                abandoned[overdue[0]] = worker
                break
    # They may only be slow, as a driver's first call can be.
    grace = half_time.at_most(4 * patience)
    for worker in abandoned.values():
        if worker.ends_by(grace):
            worker.result(grace)
    answered = results.copy()
    is_only_slow = not answered.keys().isdisjoint(abandoned)
    return answered, [] if is_only_slow else stuck
