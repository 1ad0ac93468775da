"""Runs a command on a simulated machine."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from _torch_peer.describe.machine_file import Machine
from _torch_peer.errors import PeerError
from _torch_peer.sim.stand_ins import link_libraries, write_machine

_CACHE_VARIABLE = "TORCH_PEER_CACHE_DIR"


def run(machine: Machine, command: Sequence[str]) -> int:
    """Runs a command on the machine, and returns its exit status as a shell would."""
    with tempfile.TemporaryDirectory(prefix="torch-peer-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        variables = link_libraries(folder, os.environ) | machine_variables(folder, machine)
        status = _run_passing_signals(command, {**os.environ, **variables})
    return status if status >= 0 else 128 - status


def machine_variables(folder: Path, machine: Machine) -> dict[str, str]:
    cache = os.environ.get(_CACHE_VARIABLE, str(folder / "cache"))
    return {_CACHE_VARIABLE: cache, **write_machine(folder, machine)}


def _run_passing_signals(command: Sequence[str], environment: Mapping[str, str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        elif number != signal.SIGINT or not _in_foreground():  # a terminal tells the child itself
            child.send_signal(number)

    is_main = threading.current_thread() is threading.main_thread()  # no other may set a handler
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ()
    wanted = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, forward) for number in wanted}
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
        for number in early:
            child.send_signal(number)
        return child.wait()
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise PeerError(f"cannot run {command[0]!r}: {why}") from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
