"""An all-gather of JSON through a torch.distributed store.

Each round ends with one outcome, which the first rank to know it writes. So the ranks either all
get every report, or all get the same error. A rank always joins the round that is open, so a
group can try again after a timeout.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._errors import PeerError

_COMPLETE = b"complete"
_FAREWELL_SECONDS = 5.0


def all_gather(
    store: Any, rank: int, size: int, action: Callable[[], Any], deadline: float, timeout: float
) -> list[Any]:
    """Every rank's `action()`. If one raises, that rank still takes part, and all raise."""
    cause = None
    try:
        report = {"value": action()}
    except Exception as error:
        report, cause = {"error": f"{type(error).__name__}: {error}"}, error
    try:
        texts = _exchange(store, rank, size, json.dumps(report), deadline, timeout)
    except PeerError:
        raise
    except RuntimeError as error:
        raise PeerError(f"group_topology lost the group's store: {error}") from error
    reports = [_decode(sender, text) for sender, text in enumerate(texts)]
    failed = [sender for sender, report in enumerate(reports) if "value" not in report]
    if failed:
        message = f"group_topology failed on {_name(failed)}: {reports[failed[0]].get('error')}"
        raise PeerError(message) from cause
    return [report["value"] for report in reports]


def _exchange(
    store: Any, rank: int, size: int, text: str, deadline: float, timeout: float
) -> list[bytes]:
    number = store.compare_set("round", "", "0").decode()
    keys = [f"{number}/{sender}" for sender in range(size)]
    outcome_key, arrived_key, left_key = (f"{number}/{k}" for k in ("outcome", "arrived", "left"))

    def decide(outcome: bytes) -> None:
        # The next round opens first: whoever reads the outcome may come straight back.
        store.compare_set("round", number, str(int(number) + 1))
        store.compare_set(outcome_key, "", outcome.decode())

    store.set(keys[rank], text)
    if store.add(arrived_key, 1) >= size and store.check(keys):
        decide(_COMPLETE)
    if not _poll(lambda: store.check([outcome_key]), deadline):
        missing = [sender for sender, key in enumerate(keys) if not store.check([key])]
        late = f"group_topology timed out after {timeout:g} s waiting for {_name(missing)}"
        decide(late.encode() if missing else _COMPLETE)
    outcome = store.get(outcome_key)
    texts = store.multi_get(keys) if outcome == _COMPLETE else None

    # The store may live in rank 0's process, so that rank leaves last, and tidies up.
    with suppress(RuntimeError):
        store.add(left_key, 1)
        if rank == 0:
            all_left = _poll(
                lambda: store.add(left_key, 0) >= store.add(arrived_key, 0),
                time.monotonic() + _FAREWELL_SECONDS + size / 100,
            )
            for key in [*keys, outcome_key, arrived_key, left_key] if all_left and texts else []:
                store.delete_key(key)
    if texts is None:
        raise PeerError(outcome.decode(errors="replace"))
    return list(texts)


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
