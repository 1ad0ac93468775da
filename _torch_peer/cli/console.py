"""Writes to the terminal: results to standard output, and all else to standard error."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from _torch_peer.support import log


def show(output: str) -> None:
    """Prints a result. A character that the terminal lacks, as in a device's name, is escaped."""
    encoding = sys.stdout.encoding or "utf-8"
    print(output.encode(encoding, "backslashreplace").decode(encoding))


def complain(problem: object) -> None:
    """Prints an error or a notice."""
    print(f"torch-peer: {problem}", file=sys.stderr)


@contextmanager
def showing_logs(*, verbose: bool) -> Iterator[None]:
    """Prints the library's warnings as the command's own, and its debug log if `verbose`."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("torch-peer: %(message)s"))
    logger = log.logger()
    former_level = logger.level
    logger.addHandler(handler)
    if verbose:
        logger.setLevel(logging.DEBUG)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(former_level)


def _show_warning(message: Warning | str, *source: object, **more: object) -> None:
    # A line of our source would mean nothing to the user of a command.
    complain(str(message).removeprefix("torch_peer: "))


@contextmanager
def progress_line() -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function that shows (activity, pairs done, total), and wipes its line at the end."""
    try:
        yield _show_progress
    finally:
        _overwrite_line("")


def _show_progress(activity: str, done: int, total: int) -> None:
    _overwrite_line(f"{activity} pairs: {done} of {total}")


def _overwrite_line(line: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{line:40}\r", end="", file=sys.stderr, flush=True)
