"""Starts, asks and stops helper processes."""

import logging
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from _torch_peer.drivers import vendors
from _torch_peer.errors import (
    DeadlineError,
    HelperDiedError,
    HelperKilledError,
    NoHelperError,
    PeerError,
)
from _torch_peer.support import log, settings
from _torch_peer.support.deadline import Deadline

#: A function of this package, and its arguments.
Call = tuple[Callable[..., Any], tuple[object, ...]]

_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "main.py")
_OUTPUT_KEPT = 1500


class Helper:
    """One process. It dies with the thread that started it, so use it from that thread."""

    def __init__(self, changes: Mapping[str, str | None]) -> None:
        """`changes` are variables to set in its environment or, by None, to remove."""
        self._received = b""
        self._output = b""
        self._status: int | None = None
        merged: dict[str, str | None] = {**os.environ, **changes, settings.IS_HELPER: "1"}
        for vendor in vendors.ALL:
            merged |= vendor.transfers.helper_variables()
        environment = {name: value for name, value in merged.items() if value is not None}
        try:
            with ExitStack() as ours, ExitStack() as theirs:
                self.socket, their_socket = _socket_pair(ours, theirs)
                self.output, their_output = _socket_pair(ours, theirs)
                self._pid = _spawn(environment, their_socket.fileno(), their_output.fileno())
                ours.pop_all()
        except (OSError, ValueError) as error:
            raise NoHelperError(f"cannot start a helper process: {error}") from error

    def send(self, calls: Sequence[Call]) -> None:
        # By name, which the helper looks up once. Pickle would do so each time, on both sides.
        named = [(function.__module__, function.__name__, given) for function, given in calls]
        with suppress(OSError):  # `receive` reports a dead helper
            self.socket.sendall(pickle.dumps(named), socket.MSG_NOSIGNAL)

    def receive(self) -> list[Any]:
        """Call it when readable. The results that have come whole, with an error for a failure."""
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            data = b""
        if not data:
            return [self._death()]
        self._received += data
        results = []
        while len(self._received) >= (end := 4 + int.from_bytes(self._received[:4], "little")):
            result, notes = pickle.loads(self._received[4:end])
            self._received = self._received[end:]
            results.append(result)
            for line in notes:
                log.debug("Helper %d: %s", self._pid, line)
        return results

    def read_output(self) -> None:
        """Keeps the end of what it prints, and keeps it from blocking on a full buffer."""
        with suppress(OSError):
            data = self.output.recv(1 << 18, socket.MSG_DONTWAIT)
            self._output = (self._output + data)[-_OUTPUT_KEPT:]
            if not data:
                self.output.close()

    def last_words(self) -> str:
        """The end of a sentence about this helper."""
        self.read_output()
        text = " ".join(self._output.decode(errors="replace").split())
        return f"; it last printed: {text}" if text else ""

    def kill(self) -> None:
        if self._status is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self.socket.close()
        self.output.close()

    def reap(self, deadline: Deadline) -> bool:
        """Whether the process was gone by the deadline."""
        pause = 0.001
        while self._status is None:
            try:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
            except ChildProcessError:  # the caller ignores SIGCHLD, or reaps children itself
                pid, status = self._pid, 0
            if pid:
                self._status = os.waitstatus_to_exitcode(status)
            elif not deadline.left():
                return False
            else:
                time.sleep(min(pause, deadline.left()))
                pause = min(pause * 2, 1.0)
        return True

    def _death(self) -> PeerError:
        self.reap(Deadline(0.1))
        status = self._status or 0
        ending = f"exited with status {status}" if status else "ended"
        if status < 0:
            ending = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        message = f"the helper process {ending}{self.last_words()}"
        log.debug("Helper %d: %s", self._pid, message)
        from_outside = -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
        return HelperKilledError(message) if from_outside else HelperDiedError(message)


def _socket_pair(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, socket.socket]:
    near, far = socket.socketpair()
    for end in (ours.enter_context(near), theirs.enter_context(far)):
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return near, far


def _spawn(environment: Mapping[str, str], requests: int, output: int) -> int:
    if not sys.executable or getattr(sys, "frozen", False) or settings.IS_HELPER in os.environ:
        raise ValueError(f"sys.executable is {sys.executable!r}, which is not a Python interpreter")
    is_verbose = log.logger().isEnabledFor(logging.DEBUG)
    # -S: no start-up hooks of site-packages, which could import anything.
    command = [sys.executable, "-S", _SCRIPT, str(os.getpid()), str(is_verbose)]
    command += [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    # Through a spare number first, since a caller without standard streams gets 0 to 2 for ours.
    spare = max(requests, output, 2) + 1
    moves = (output, spare), (requests, 0), (spare, 1), (spare, 2)
    actions: list[tuple[int, ...]] = [(os.POSIX_SPAWN_DUP2, *move) for move in moves]
    actions += [(os.POSIX_SPAWN_CLOSE, number) for number in {spare, *_inheritable()}]
    # Not subprocess, which can block for good if another thread forks at that moment.
    # Its own process group, so that Ctrl-C goes to the caller, which then stops it.
    return os.posix_spawn(sys.executable, command, environment, file_actions=actions, setpgroup=0)


def _inheritable() -> list[int]:
    """Such as sockets that C libraries in the caller opened without close-on-exec."""
    numbers = []
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if int(name) > 2 and os.get_inheritable(int(name)):
                numbers.append(int(name))
    return numbers


def readable(helpers: Iterable[Helper], seconds: float) -> list[Helper]:
    """Waits at most so long. It may return early with none."""
    poll = select.poll()
    owners = {}
    for helper in helpers:
        for end in (helper.socket, helper.output):
            if end.fileno() >= 0:
                owners[end.fileno()] = helper
                poll.register(end, select.POLLIN)
    ready = []
    for number, _ in poll.poll(max(0.0, seconds) * 1000):
        if number == owners[number].socket.fileno():
            ready.append(owners[number])
        else:
            owners[number].read_output()
    return ready


def stop(helpers: Sequence[Helper], deadline: Deadline) -> None:
    """Kills helpers. One that is stuck in the driver cannot die yet, and is left to a thread."""
    for helper in helpers:
        helper.kill()
    for helper in helpers:
        if not helper.reap(deadline):
            threading.Thread(target=helper.reap, args=(Deadline(1e9),), daemon=True).start()


def ask(helper: Helper, call: Call, deadline: Deadline) -> Any:
    """The result of one call. It raises the call's error, or a DeadlineError."""
    helper.send([call])
    while deadline.left():
        for result in helper.receive() if readable([helper], deadline.left()) else ():
            if isinstance(result, PeerError):
                raise result
            return result
    raise DeadlineError(
        f"the GPU driver did not answer a helper process within {deadline.timeout:g} s"
        + helper.last_words()
    )


def call_once(call: Call, changes: Mapping[str, str | None], deadline: Deadline) -> Any:
    """Runs one call in a helper of its own."""
    helper = Helper(changes)
    try:
        return ask(helper, call, deadline.with_reserve(0.5))
    finally:
        stop([helper], deadline.at_most(1.0))
