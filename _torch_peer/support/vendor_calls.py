"""Which of a vendor's functions a thread is inside, so that a deadline can name what stuck."""

from _torch_peer import _C

#: By each thread's ident, where Python makes the call. The extension keeps track of its own.
made_by_python: dict[int, str] = {}


def running_in(thread: int) -> str:
    """Returns the name of the function, or nothing if the thread is inside none."""
    return made_by_python.get(thread) or _C.call_in_progress(thread) or ""


def as_stuck(function: str) -> str:
    """Returns the end of a message, which names the function if there is one."""
    return f": {function} has not returned" if function else ""
