"""Runs a command on a simulated machine."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import PeerError
from ..machine_file import Machine
from .stand_ins import link_libraries, write_machine


def run(machine: Machine, command: Sequence[str]) -> int:
    """Runs a command on the machine, and returns its exit status as a shell would."""
    with tempfile.TemporaryDirectory(prefix="torch-peer-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        environment = {
            "TORCH_PEER_CACHE_DIR": str(folder / "cache"),
            **os.environ,
            **link_libraries(folder, os.environ),
            **write_machine(folder, machine),
        }
        status = _run_passing_signals(command, environment)
    return status if status >= 0 else 128 - status


def _run_passing_signals(command: Sequence[str], environment: Mapping[str, str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        elif number != signal.SIGINT or not _in_foreground():  # a terminal tells the child itself
            child.send_signal(number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    wanted = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, forward) for number in wanted}
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
        for number in early:
            child.send_signal(number)
        return child.wait()
    except OSError as error:
        raise PeerError(f"cannot run {command[0]!r}: {error.strerror}") from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
