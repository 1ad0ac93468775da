"""Driver calls that must run in the caller's process, and must not outlast its deadline.

They run on daemon threads, which are abandoned if they stick.
"""

import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_within(
    function: Callable[[Item], Result], items: Sequence[Item], patience: float, deadline: float
) -> tuple[dict[Item, Result], list[Item]]:
    """The results so far, and the items that stuck for `patience` seconds. Errors are raised."""
    remaining = list(reversed(items))
    taken: list[Item] = []
    results: dict[Item, Result] = {}
    errors: list[Exception] = []
    stuck: list[Item] = []

    def work() -> None:
        while remaining and not errors:
            taken.append(item := remaining.pop())
            try:
                results[item] = function(item)
            except Exception as error:
                errors.append(error)
            if item in stuck:  # another thread has taken over
                return

    while remaining and not errors and time.monotonic() < deadline:
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        while thread.is_alive() and time.monotonic() < deadline:
            before, wait = len(results), min(patience, deadline - time.monotonic())
            thread.join(wait)
            if thread.is_alive() and taken and len(results) == before and wait == patience:
                stuck.append(taken[-1])
                break
    if errors:
        raise errors[0]
    return {item: result for item, result in results.copy().items() if item not in stuck}, stuck


def call_within(function: Callable[[], Result], deadline: float) -> Result | None:
    """None if it has not returned by the deadline."""
    return map_within(lambda _: function(), [None], float("inf"), deadline)[0].get(None)
