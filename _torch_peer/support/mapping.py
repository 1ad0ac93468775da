"""Calls a function on many items by a deadline, going on past any item on which it sticks."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from _torch_peer.support.deadline import Background, Deadline

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_within(
    function: Callable[[Item], Result], items: Sequence[Item], patience: float, deadline: Deadline
) -> tuple[dict[Item, Result], list[Item]]:
    """Returns the results so far, and the items that stuck of their own accord. Errors are raised.

    After `patience` seconds on one item, the rest go on without it. If the next sticks as well,
    it may only be waiting for the same lock, so it is in neither list.
    """
    return _Mapping(function, items, patience, deadline).run()


class _Mapping(Generic[Item, Result]):
    """One call of `map_within`. A single thread at a time takes the items in turn."""

    def __init__(
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        patience: float,
        deadline: Deadline,
    ) -> None:
        self._function = function
        self._remaining = list(reversed(items))
        self._patience = patience
        self._deadline = deadline
        self._results: dict[Item, Result] = {}
        #: The item that the newest thread is on, and since when.
        self._current: tuple[Item, float] | None = None
        self._abandoned: dict[Item, Background[None]] = {}

    def run(self) -> tuple[dict[Item, Result], list[Item]]:
        half_time = self._deadline.share(1 / 2)
        stuck: list[Item] = []
        while self._remaining and self._deadline.left():
            answered_before = len(self._results)
            self._current = None
            thread = Background(self._work)
            overdue = self._watch(thread)
            if overdue is None:
                continue
            # Having answered nothing, it may only be queued behind the one that stuck before it.
            if not self._abandoned or len(self._results) > answered_before:
                stuck.append(overdue)
            self._abandoned[overdue] = thread

        # They may only be slow, as a driver's first call can be.
        grace = half_time.at_most(4 * self._patience)
        for thread in self._abandoned.values():
            if thread.ends_by(grace):
                thread.result(grace)  # for its error
        results = self._results.copy()
        were_only_slow = any(item in results for item in self._abandoned)
        return results, [] if were_only_slow else stuck

    def _work(self) -> None:
        while self._remaining and self._deadline.left():
            item = self._remaining.pop()
            self._current = item, time.monotonic()
            self._results[item] = self._function(item)
            if item in self._abandoned:  # another thread has taken over
                return

    def _watch(self, thread: Background[None]) -> Item | None:
        """Waits for a thread, and returns the item that it is stuck on, if it sticks."""
        while self._deadline.left():
            if thread.ends_by(self._deadline.at_most(0.1)):
                thread.result(self._deadline)  # for its error
                return None
            if self._current:
                item, since = self._current
                if time.monotonic() - since >= self._patience:
                    return item
        return None
