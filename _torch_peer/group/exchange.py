"""All-gathers of JSON through a torch.distributed store.

One call of the collective is one round, in which each rank takes its seat once. Each step of the
round ends with one outcome, which the first rank to know it writes: everyone's reports, or who is
missing. So the ranks either all get the reports, or all get the same error.

Every rank fetches the reports, so they hold only what is alike from host to host. What names a GPU
goes on a board, which only the ranks of one host or fabric read, in the next step.

A rank that is interrupted calls the round off, and so does one that finds its seat taken by a
process that has died. The others then start again in the next round.
"""

import hashlib
import itertools
import json
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from _torch_peer.errors import PeerError
from _torch_peer.group.tally import Tally
from _torch_peer.group.tree import Tree, peek
from _torch_peer.support.deadline import Background, Deadline

Result = TypeVar("Result")

_REPORTS, _TIMEOUT, _CALLED_OFF = b"R", b"T", b"X"
_FAREWELL_SECONDS = 5.0
_MOST_NAMED = 16
# How often the waiting ranks together may ask the store, which serves one request at a time.
_POLLS_PER_SECOND = 25_000

OUT_OF_STEP = (
    "is out of step: all ranks must call group_topology equally often, "
    "with the same release of torch_peer"
)


class Reports(NamedTuple):
    #: Rank `r` sent `distinct[picks[r]]`.
    distinct: list[Any]
    picks: list[int]
    least: float

    def senders(self, is_wanted: Callable[[Any], object]) -> list[int]:
        wanted = [is_wanted(report) for report in self.distinct]
        return [rank for rank, pick in enumerate(self.picks) if wanted[pick]] if any(wanted) else []


class _CalledOffError(Exception):
    pass


def run_round(
    store: Any,
    rank: int,
    size: int,
    deadline: Deadline,
    steps: Callable[["Round"], Result],
    name: str = "group_topology",
) -> Result:
    """Runs `steps`, from the start again whenever the round is called off. Errors use `name`."""
    while True:
        current = Round(store, rank, size, deadline, name)
        try:
            current.join()
            try:
                return steps(current)
            except PeerError:
                current.confirm()
                raise
        except _CalledOffError:
            current.is_called_off = True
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

    def __init__(self, store: Any, rank: int, size: int, deadline: Deadline, name: str) -> None:
        self._name = name
        self._store, self._rank, self._size = store, rank, size
        self._deadline = deadline
        #: What to allow for a step that waits for nobody.
        self.step_seconds = 1.0 + size / 10_000
        #: When to stop waiting for the others, which leaves time to tell them.
        self.last_wait = deadline.with_reserve(self.step_seconds)
        self.is_called_off = False
        self._number: str | None = None
        self._trees: list[Tree] = []
        self._boards: list[str] = []
        self._is_complete = True
        self._store_failed = False
        self._has_left = threading.Event()

    def join(self) -> None:
        def take_seat() -> bool:
            self._number = self._store.compare_set("round", "", "0").decode()
            self._store.add(self._key("present"), 1)
            return bool(self._store.add(self._key("seat", self._rank), 1) == 1)

        if not self._request(take_seat):
            raise _CalledOffError

    def all_gather(self, action: Callable[[], Any], number: float = math.inf) -> Reports:
        """Every rank's `action()`. If one raises, that rank still takes part, and all raise."""
        cause = None
        try:
            report = {"value": action()}
        except Exception as error:
            report, cause = {"error": f"{type(error).__name__}: {error}"}, error
        self._trees.append(Tree(self._store, self._key(self._step + 1), self._size))
        outcome = self._request(lambda: self._take_part(Tally([json.dumps(report)], [0], number)))
        self._is_complete = outcome.startswith(_REPORTS)
        if outcome == _CALLED_OFF:
            raise _CalledOffError
        if not self._is_complete:
            raise PeerError(outcome[1:].decode(errors="replace"))
        tally = Tally.unpack(outcome[1:], self._size)
        reports = Reports([_decode(text) for text in tally.texts], tally.picks, tally.least)
        if failed := reports.senders(lambda report: "value" not in report):
            first = reports.distinct[reports.picks[failed[0]]].get("error")
            raise PeerError(f"{self._name} failed on {name_ranks(failed)}: {first}") from cause
        return reports._replace(distinct=[report["value"] for report in reports.distinct])

    def post(self, board: str, value: Any) -> None:
        """For an action. The actions of later steps can read it."""
        self._boards.append(self._board_key(board))
        line = json.dumps([self._rank, value], separators=(",", ":")) + "\n"
        self._request(lambda: self._store.append(self._boards[-1], line))

    def read(self, board: str) -> dict[int, Any]:
        """What each rank has posted, in rank order."""
        lines = self._request(lambda: peek(self._store, self._board_key(board))).splitlines()
        posts = dict(map(json.loads, lines))
        return {rank: posts[rank] for rank in sorted(posts)}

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
            raise PeerError(f"{self._name} lost the group's store: {error}") from error

    def _key(self, *parts: object) -> str:
        # With the size, as a job may be restarted with fewer ranks.
        return "/".join(map(str, (f"{self._number}of{self._size}", *parts)))

    def _board_key(self, board: str) -> str:
        return self._key("board", hashlib.sha256(board.encode(errors="replace")).hexdigest()[:32])

    @property
    def _step(self) -> int:
        return len(self._trees)

    def _take_part(self, report: Tally) -> bytes:
        store, tree, key = self._store, self._trees[-1], self._key(self._step, "outcome")
        if everyones := tree.submit(self._rank, report):
            return bytes(store.compare_set(key, "", _REPORTS + everyones.pack()))
        outcome = self._poll(lambda: peek(store, key), self.last_wait, self._has_left)
        if not outcome and not self._has_left.is_set() and store.add(f"{key}/late", 1) > 1:
            # Another rank is looking for who is missing. All at once would swamp the store.
            a_while = self._deadline.at_most(self._deadline.left() / 2)
            outcome = self._poll(lambda: peek(store, key), a_while, self._has_left)
        if outcome or self._has_left.is_set():
            return outcome or _CALLED_OFF
        return bytes(store.compare_set(key, "", self._late_outcome(tree)))

    def _late_outcome(self, tree: Tree) -> bytes:
        parts: list[Tally] = []
        missing: list[int] = []
        for found in tree.search():
            parts.append(found) if isinstance(found, Tally) else missing.append(found)
            if len(missing) > _MOST_NAMED:
                break
        if not missing:  # all have sent theirs, and one stopped on its way up the tree
            return _REPORTS + Tally.join(parts).pack()
        # Now, so that a rank which is only late does not take this round for its own.
        self._open_next_round()
        late = f"after {self._deadline.timeout:g} s waiting for {name_ranks(missing)}"
        return _TIMEOUT + f"{self._name} timed out {late}".encode()

    def _open_next_round(self) -> None:
        self._store.compare_set("round", self._number, str(int(self._number or 0) + 1))

    def _leave(self, farewell: Deadline) -> None:
        store, present = self._store, self._key("present")
        self._open_next_round()
        if self.is_called_off:
            # The others wait in the first step that has no outcome.
            for step in itertools.count(1):
                outcome = store.compare_set(self._key(step, "outcome"), "", _CALLED_OFF)
                if not outcome.startswith(_REPORTS):
                    return
        # A timeout stays, for the late rank to find.
        if self._is_complete:
            nodes = [key for tree in self._trees for key in tree.finished_keys]
            for key in [*nodes, *self._boards, self._key("seat", self._rank)]:
                store.delete_key(key)
        store.add(present, -1)
        # The store may live in rank 0's process, so that rank leaves last.
        all_left = self._rank == 0 and self._poll(lambda: store.add(present, 0) <= 0, farewell)
        if all_left and self._is_complete:
            for key in [*(self._key(step + 1, "outcome") for step in range(self._step)), present]:
                store.delete_key(key)

    def _poll(
        self, ask: Callable[[], Result], deadline: Deadline, stop: threading.Event | None = None
    ) -> Result:
        """Not store.wait, which would block the other users of the connection."""
        stop = stop or threading.Event()
        pause = max(0.001, self._size / _POLLS_PER_SECOND)
        longest = max(0.1, min(self._size / 2000, 1.0), pause)
        while not (answer := ask()):
            if not deadline.left() or stop.wait(min(pause, deadline.left())):
                break
            pause = min(pause * 2, longest)
        return answer


def _decode(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        report = json.loads(text)
        if isinstance(report, dict):
            return report
    return {"error": "it sent something that is not a report"}


def name_ranks(ranks: list[int]) -> str:
    more = " and more" * (len(ranks) > _MOST_NAMED)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MOST_NAMED]))}{more}"
