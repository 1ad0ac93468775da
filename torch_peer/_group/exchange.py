"""All-gathers of JSON through a torch.distributed store.

Each step ends with one outcome, which the first rank to know it writes: everyone's reports, or who
is missing. So the ranks either all get the reports, or all get the same error. A call joins the
round that is open and stays in it, so a group can try again after a timeout.
"""

import json
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._errors import PeerError

_REPORTS, _TIMEOUT = b"R", b"T"
_FAREWELL_SECONDS = 5.0


class Exchange:
    """The steps of one call."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._round: str | None = None
        self._step = 0

    def all_gather(self, action: Callable[[], Any], deadline: float) -> list[Any]:
        """Every rank's `action()`. If one raises, that rank still takes part, and all raise."""
        cause = None
        try:
            report = {"value": action()}
        except Exception as error:
            report, cause = {"error": f"{type(error).__name__}: {error}"}, error
        try:
            outcome = self._take_part(json.dumps(report), deadline)
        except RuntimeError as error:
            raise PeerError(f"group_topology lost the group's store: {error}") from error
        if not outcome.startswith(_REPORTS):
            raise PeerError(outcome[1:].decode(errors="replace"))
        texts = zlib.decompress(outcome[1:]).split(b"\n")
        reports = [_decode(sender, text) for sender, text in enumerate(texts)]
        failed = [sender for sender, report in enumerate(reports) if "value" not in report]
        if failed:
            message = f"group_topology failed on {_name(failed)}: {reports[failed[0]].get('error')}"
            raise PeerError(message) from cause
        return [report["value"] for report in reports]

    def _take_part(self, text: str, deadline: float) -> bytes:
        store = self._store
        self._round = self._round or store.compare_set("round", "", "0").decode()
        self._step += 1
        prefix = f"{self._round}/{self._step}/"
        keys = [f"{prefix}{sender}" for sender in range(self._size)]
        outcome_key, arrived_key, left_key = (prefix + k for k in ("outcome", "arrived", "left"))

        store.set(keys[self._rank], text)
        is_last = store.add(arrived_key, 1) >= self._size and store.check(keys)
        if is_last or not _poll(lambda: store.check([outcome_key]), deadline):
            self._decide(keys, outcome_key)
        outcome = bytes(store.get(outcome_key))

        # The store may live in rank 0's process, so that rank leaves last, and tidies up.
        with suppress(RuntimeError):
            store.add(left_key, 1)
            all_left = self._rank == 0 and _poll(
                lambda: store.add(left_key, 0) >= store.add(arrived_key, 0),
                time.monotonic() + _FAREWELL_SECONDS + self._size / 100,
            )
            # A timeout stays, for the late rank to find.
            if all_left and outcome.startswith(_REPORTS):
                for key in [*keys, outcome_key, arrived_key, left_key]:
                    store.delete_key(key)
        return outcome

    def _decide(self, keys: list[str], outcome_key: str) -> None:
        store = self._store
        if store.check(keys):
            # Compressed, since every rank fetches it, and the reports of a host are much alike.
            texts = (text.replace(b"\n", b" ") for text in store.multi_get(keys))
            outcome = _REPORTS + zlib.compress(b"\n".join(texts))
        else:
            missing = [sender for sender, key in enumerate(keys) if not store.check([key])]
            if not missing:
                return self._decide(keys, outcome_key)
            late = f"timed out after {self._timeout:g} s waiting for {_name(missing)}"
            outcome = _TIMEOUT + f"group_topology {late}".encode()
        # The next round opens first: whoever reads the outcome may come straight back.
        store.compare_set("round", self._round, str(int(self._round or 0) + 1))
        store.compare_set(outcome_key, "", outcome)


def _poll(condition: Callable[[], bool], deadline: float) -> bool:
    """Not store.wait, which would block Ctrl-C and the other users of the connection."""
    pause = 0.001
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return True


def _decode(sender: int, text: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        report = json.loads(text)
        if isinstance(report, dict):
            return report
    return {"error": f"rank {sender} sent something that is not a report"}


def _name(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:16]))}{more}"
