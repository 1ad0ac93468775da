"""Time limits. A call that may stick runs on a daemon thread, which is abandoned if it does."""

from __future__ import annotations

import _thread
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from _torch_peer.errors import DeadlineError

Result = TypeVar("Result")

#: What a call gets even if no time is left, so that one which waits for nothing still answers.
_LEAST_WAIT = 0.005

#: The process and the thread of each `Background` that is running. `threading` lists none of them.
_threads: set[tuple[int, int]] = set()


class Deadline:
    """A moment on the monotonic clock: `timeout` seconds from now, unless `at` gives it."""

    def __init__(self, timeout: float, at: float | None = None) -> None:
        #: What the caller allowed in all. Earlier deadlines keep it, for messages and patience.
        self.timeout = timeout
        self.at = time.monotonic() + timeout if at is None else at

    def left(self) -> float:
        """Returns the seconds until then, and zero after it."""
        return max(0.0, self.at - time.monotonic())

    def at_most(self, seconds: float) -> Deadline:
        """Returns this deadline, or one so many seconds from now if that is sooner."""
        return Deadline(self.timeout, min(self.at, time.monotonic() + seconds))

    def share(self, fraction: float) -> Deadline:
        """Returns one that comes once this fraction of what is left has gone by."""
        return self.at_most(fraction * self.left())

    def with_reserve(self, most: float) -> Deadline:
        """Returns one that leaves time for finishing: a tenth of what is left, up to `most`."""
        return Deadline(self.timeout, self.at - min(most, self.left() / 10))


class Background(Generic[Result]):
    """A function that has started on its own thread."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self._results: list[Result] = []
        self._errors: list[BaseException] = []
        self._process = os.getpid()
        self._running = _thread.allocate_lock()
        self._running.acquire()
        # `threading.Thread` waits for the thread to begin, which doubles the time of a short call.
        self._thread = _thread.start_new_thread(self._run, (function,))

    def _run(self, function: Callable[[], Result]) -> None:
        thread = _thread.get_ident()
        _threads.add((self._process, thread))
        try:
            self._results.append(function())
        except BaseException as error:
            self._errors.append(error)
        finally:
            _threads.discard((self._process, thread))
            if sys.version_info < (3, 13):  # which list a thread for good once it has logged
                threading._active.pop(thread, None)  # type: ignore[attr-defined]
            self._running.release()

    def _has_ended(self) -> bool:
        return bool(self._results or self._errors)

    def is_running(self) -> bool:
        """Whether it has yet to return or raise. A forked child does not inherit the thread."""
        return self._process == os.getpid() and not self._has_ended()

    def ends_by(self, deadline: Deadline) -> bool:
        """Waits for it until the deadline, and returns whether it ended."""
        seconds = max(deadline.left(), _LEAST_WAIT)
        if self.is_running() and self._running.acquire(timeout=seconds):
            self._running.release()  # for any other thread that waits
        return self._has_ended()

    def stuck_in(self) -> str:
        """Returns the end of a message, which names the vendor's call that holds it up, if any."""
        # Not at the top: the command line must start without the extension.
        from _torch_peer.support import vendor_calls

        # If it is inside none, it may be waiting for a lock that is held by a thread which is.
        # Not by `sys._current_frames`, which can deadlock before Python 3.11.12.
        others = [thread for process, thread in _threads.copy() if process == os.getpid()]
        others += [thread.ident or 0 for thread in threading.enumerate()]
        for thread in (self._thread, *others):
            if function := vendor_calls.running_in(thread):
                return vendor_calls.as_stuck(function)
        return ""

    def result(self, deadline: Deadline, late: str = "the GPU driver did not answer") -> Result:
        """Returns its result, or raises its error. At the deadline, it raises DeadlineError."""
        if not self.ends_by(deadline):
            raise DeadlineError(f"{late} within {deadline.timeout:g} s{self.stuck_in()}")
        if self._errors:
            raise self._errors[0]
        return self._results[0]
