"""Starts, asks and stops helper processes."""

import importlib.util
import json
import os
import selectors
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from .._errors import DriverError, NoDevicesError, PeerError

# Starting the driver on a large idle machine can take this long.
DEFAULT_TIMEOUT = 120.0

_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "main.py")


class HelperDiedError(PeerError):
    pass


class Helper:
    """One process. It dies with the thread that started it, so use it from that thread."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        nvml = importlib.util.find_spec("pynvml")
        origin = nvml.origin if nvml and nvml.origin else ""
        nvml_folder = os.path.dirname(origin.removesuffix("/__init__.py"))
        # -S: no site-packages, whose start-up hooks could import anything.
        command = [sys.executable, "-S", _SCRIPT, str(os.getpid()), nvml_folder]
        self._received = b""
        self._status: int | None = None
        try:
            self._socket, theirs = socket.socketpair()
            # Not subprocess, which can block for good if another thread forks at that moment.
            with theirs:
                self._pid = os.posix_spawn(
                    sys.executable,
                    command,
                    os.environ if environment is None else environment,
                    file_actions=[
                        (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                        (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                        (os.POSIX_SPAWN_DUP2, 1, 2),
                    ],
                    setpgroup=0,  # Ctrl-C goes to the caller, which then stops us
                )
        except OSError as error:
            raise PeerError(f"cannot start a helper process: {error}") from error

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, operation: str, arguments: Sequence[object]) -> None:
        with suppress(OSError):  # `receive` reports a dead helper
            request = json.dumps([operation, arguments]).encode() + b"\n"
            self._socket.sendall(request, socket.MSG_NOSIGNAL)

    def receive(self) -> dict[str, Any] | None:
        """Call it when readable. None until a whole reply has come; `value_of` unpacks it."""
        try:
            data = self._socket.recv(1 << 20)
        except OSError:
            data = b""
        if not data:
            return {"error": f"the helper process {self._ending()}", "class": "HelperDiedError"}
        self._received += data
        if not data.endswith(b"\n"):
            return None
        line, self._received = self._received, b""
        return dict(json.loads(line))

    def kill(self) -> None:
        if self._status is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self._socket.close()

    def reap(self, deadline: float) -> bool:
        """Whether the process was gone by the deadline."""
        pause = 0.001
        while self._status is None:
            try:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
            except ChildProcessError:  # the caller ignores SIGCHLD, or reaps children itself
                pid, status = self._pid, 0
            if pid:
                self._status = os.waitstatus_to_exitcode(status)
            elif time.monotonic() >= deadline:
                return False
            else:
                time.sleep(min(pause, max(0.0, deadline - time.monotonic())))
                pause = min(pause * 2, 1.0)
        return True

    def _ending(self) -> str:
        self.reap(time.monotonic() + 0.1)
        if not self._status:
            return "ended"
        if self._status > 0:
            return f"exited with status {self._status}"
        return f"was killed by signal {-self._status} ({signal.strsignal(-self._status)})"


def value_of(reply: Mapping[str, Any]) -> Any:
    """What the operation returned, or the error that it raised."""
    if "error" not in reply:
        return reply["value"]
    if reply["class"] == "DriverError":
        raise DriverError(reply["error"], reply["name"])
    for known in (HelperDiedError, NoDevicesError, PeerError):
        if reply["class"] == known.__name__:
            raise known(reply["error"])
    raise PeerError(f"the helper process failed: {reply['class']}: {reply['error']}")


def readable(helpers: Iterable[Helper], deadline: float) -> list[Helper]:
    with selectors.PollSelector() as selector:
        for helper in helpers:
            selector.register(helper, selectors.EVENT_READ, helper)
        return [key.data for key, _ in selector.select(deadline - time.monotonic())]


def stop(helpers: Sequence[Helper], deadline: float) -> None:
    """Kills helpers. One that is stuck in the driver cannot die yet, and is left to a thread."""
    for helper in helpers:
        helper.kill()
    for helper in helpers:
        if not helper.reap(deadline):
            threading.Thread(target=helper.reap, args=(float("inf"),), daemon=True).start()


def environment_with(**changes: str | None) -> dict[str, str]:
    """This process's environment, with some variables set or, by None, removed."""
    return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


def ask_once(
    operation: str,
    arguments: Sequence[object],
    environment: Mapping[str, str] | None,
    timeout: float,
) -> Any:
    deadline = time.monotonic() + timeout
    helper = Helper(environment)
    try:
        helper.send(operation, arguments)
        while readable([helper], deadline):
            reply = helper.receive()
            if reply is not None:
                return value_of(reply)
        raise PeerError(f"the GPU driver did not answer a helper process within {timeout:.3g} s")
    finally:
        stop([helper], time.monotonic() + 1.0)
