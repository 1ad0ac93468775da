"""All-gathers of JSON through a torch.distributed store.

One call of the collective is one round, in which each rank takes its seat once. Each step of the
round ends with one outcome, which the first rank to know it writes: everyone's reports, or who is
missing. So the ranks either all get the reports, or all get the same error.

A rank that is interrupted calls the round off, and so does one that finds its seat taken by a
process that has died. The others then start again in the next round.
"""

import json
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ..deadline import Background, Deadline
from ..errors import PeerError

Result = TypeVar("Result")

MAX_STEPS = 3

_REPORTS, _TIMEOUT, _CALLED_OFF = b"R", b"T", b"X"
_FAREWELL_SECONDS = 5.0


class _CalledOffError(Exception):
    pass


def run_round(
    store: Any, rank: int, size: int, deadline: Deadline, steps: Callable[["Round"], Result]
) -> Result:
    """Runs `steps`, from the start again whenever the round is called off."""
    while True:
        current = Round(store, rank, size, deadline)
        try:
            current.join()
            try:
                return steps(current)
            except PeerError:
                current.confirm()
                raise
        except _CalledOffError:
            continue
        except PeerError:  # every rank has this one
            raise
        except BaseException:
            current.is_called_off = True
            raise
        finally:
            current.leave()


class Round:
    """Every request runs on a thread of its own, as a store that has frozen never answers."""

    def __init__(self, store: Any, rank: int, size: int, deadline: Deadline) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._deadline = deadline
        #: When to stop waiting for the others, which leaves time to tell them.
        self.last_wait = deadline.with_reserve(1.0)
        self.is_called_off = False
        self._number: str | None = None
        self._step = 0
        self._is_complete = True
        self._store_failed = False
        self._has_left = threading.Event()

    def join(self) -> None:
        def take_seat() -> bool:
            self._number = self._store.compare_set("round", "", "0").decode()
            return bool(self._store.add(self._key("seat", self._rank), 1) == 1)

        if not self._request(take_seat):
            self.is_called_off = True
            raise _CalledOffError

    def all_gather(self, action: Callable[[], Any]) -> list[Any]:
        """Every rank's `action()`. If one raises, that rank still takes part, and all raise."""
        cause = None
        try:
            report = {"value": action()}
        except Exception as error:
            report, cause = {"error": f"{type(error).__name__}: {error}"}, error
        self._step += 1
        outcome = self._request(lambda: self._take_part(json.dumps(report)))
        self._is_complete = outcome.startswith(_REPORTS)
        if outcome == _CALLED_OFF:
            raise _CalledOffError
        if not self._is_complete:
            raise PeerError(outcome[1:].decode(errors="replace"))
        texts = zlib.decompress(outcome[1:]).split(b"\n")
        reports = [_decode(sender, text) for sender, text in enumerate(texts)]
        failed = [sender for sender, report in enumerate(reports) if "value" not in report]
        if failed:
            message = f"group_topology failed on {name_ranks(failed)}"
            raise PeerError(f"{message}: {reports[failed[0]].get('error')}") from cause
        return [report["value"] for report in reports]

    def confirm(self) -> None:
        """A first report may be a dead rank's, so an error in one takes a second step."""
        if self._step == 1 and self._is_complete and not self._store_failed:
            with suppress(PeerError):
                self.all_gather(lambda: None)

    def leave(self) -> None:
        self._has_left.set()
        if self._number is None or self._store_failed:
            return
        farewell = self._deadline.at_most(_FAREWELL_SECONDS + self._size / 100)
        if self.is_called_off:
            farewell = farewell.at_most(1.0)
        with suppress(RuntimeError):
            Background(lambda: self._leave(farewell.with_reserve(0.1))).result(farewell)

    def _request(self, request: Callable[[], Result]) -> Result:
        try:
            return Background(request).result(self._deadline, "it did not answer")
        except RuntimeError as error:
            self._store_failed = True
            raise PeerError(f"group_topology lost the group's store: {error}") from error

    def _key(self, *parts: object) -> str:
        return "/".join(map(str, (self._number, *parts)))

    def _take_part(self, text: str) -> bytes:
        store, step = self._store, self._step
        keys = [self._key(step, sender) for sender in range(self._size)]
        outcome_key = self._key(step, "outcome")
        store.set(keys[self._rank], text)
        is_last = store.add(self._key(step, "arrived"), 1) >= self._size and store.check(keys)
        if is_last or not _poll(lambda: store.check([outcome_key]), self.last_wait, self._has_left):
            if self._has_left.is_set():
                return _CALLED_OFF
            store.compare_set(outcome_key, "", self._outcome(keys))
        return bytes(store.get(outcome_key))

    def _outcome(self, keys: list[str]) -> bytes:
        store = self._store
        if not store.check(keys):
            missing = [sender for sender, key in enumerate(keys) if not store.check([key])]
            if missing:
                # Now, so that a rank which is only late does not take this round for its own.
                self._open_next_round()
                late = f"after {self._deadline.timeout:g} s waiting for {name_ranks(missing)}"
                return _TIMEOUT + f"group_topology timed out {late}".encode()
        # Compressed, since every rank fetches it, and the reports of a host are much alike.
        texts = (text.replace(b"\n", b" ") for text in store.multi_get(keys))
        return _REPORTS + zlib.compress(b"\n".join(texts))

    def _open_next_round(self) -> None:
        self._store.compare_set("round", self._number, str(int(self._number or 0) + 1))

    def _leave(self, farewell: Deadline) -> None:
        store = self._store
        self._open_next_round()
        if self.is_called_off:
            for step in range(1, MAX_STEPS + 1):
                store.compare_set(self._key(step, "outcome"), "", _CALLED_OFF)
            return
        # The store may live in rank 0's process, so that rank leaves last, and tidies up.
        left = self._key("left")
        store.add(left, 1)
        present = store.add(self._key(self._step, "arrived"), 0)
        all_left = self._rank == 0 and _poll(lambda: store.add(left, 0) >= present, farewell)
        # A timeout stays, for the late rank to find.
        if all_left and self._is_complete:
            ends = [*range(self._size), "outcome", "arrived"]
            keys = [self._key(step + 1, end) for step in range(self._step) for end in ends]
            for key in [*keys, *(self._key("seat", rank) for rank in range(self._size)), left]:
                store.delete_key(key)


def _poll(
    condition: Callable[[], bool], deadline: Deadline, stop: threading.Event | None = None
) -> bool:
    """Not store.wait, which would block the other users of the connection."""
    stop = stop or threading.Event()
    pause = 0.001
    while not condition():
        if not deadline.left() or stop.wait(min(pause, deadline.left())):
            return False
        pause = min(pause * 1.5, 0.1)
    return True


def _decode(sender: int, text: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        report = json.loads(text)
        if isinstance(report, dict):
            return report
    return {"error": f"rank {sender} sent something that is not a report"}


def name_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:16]))}{more}"
