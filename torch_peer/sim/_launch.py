"""Sets up a folder and an environment in which the stand-ins replace the vendors' libraries."""

import itertools
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._errors import PeerError
from .._host import SIMULATION_VARIABLE
from ._machine import Machine

# All are always present, so that no real GPU shows through.
LIBRARIES = {
    "libcuda.so.1": "_cuda",
    "libnvidia-ml.so.1": "_nvml",
    "libze_loader.so.1": "_level_zero",
    "libtorch_peer_runtime.so": "_runtime",
}


def link_libraries(folder: Path, base: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that make a new process load the stand-ins."""
    for soname, module in LIBRARIES.items():
        (folder / soname).symlink_to(Path(__file__).absolute().with_name(f"{module}.abi3.so"))

    def ahead_of(name: str, value: object) -> str:
        return f"{value}:{base[name]}" if base.get(name) else str(value)

    return {
        "LD_LIBRARY_PATH": ahead_of("LD_LIBRARY_PATH", folder),
        # By name, so that the path may hold spaces. Last, so that a sanitizer can stay first.
        "LD_PRELOAD": f"{base.get('LD_PRELOAD', '')} libtorch_peer_runtime.so".strip(),
        # For a program that finds the real loader first, through its own run path.
        "ZE_ENABLE_ALT_DRIVERS": str(folder / "libze_loader.so.1"),
    }


def write_machine(folder: Path, machine: Machine) -> dict[str, str]:
    """Writes what csrc/sim/machine.cpp reads, and returns the variable that points to it."""
    options = machine.simulation
    calls = options.get("calls", [])
    count = len(machine.devices)
    words: list[object] = [machine.device_type, options.get("context_ms", 0)]
    words += [options.get("driver_version", 13000), options.get("trace", False), count, len(calls)]
    for device in machine.devices:
        uuid = _uuid_bytes(device["uuid"])
        fabric = device["fabric"] or {}
        words += [uuid[::-1] if machine.device_type == "xpu" else uuid, device["name"]]
        words += [-1 if device["pci"] is None else device["pci"], bool(fabric)]
        words += [_uuid_bytes(fabric.get("cluster_uuid", "")), fabric.get("clique_id", 0)]
        words += [",".join(device["traits"])]
    for pair in itertools.product(range(count), range(count)):
        link = machine.links.get(pair, {"kind": "unknown"})
        words += [link.get(name) or 0 for name in ("access", "atomics", "count")]
        words += [link.get(name) or "" for name in ("kind", "pcie_path", "refusal", "fault")]
    for call in calls:
        words += [call["function"], call.get("error", 0), call.get("device", -1)]
        words += [call.get("skip", 0), call.get("times", -1), call.get("delay_ms", 0)]
    (folder / "machine").write_text(" ".join(map(_word, words)) + "\n")
    (folder / "events").touch()
    return {SIMULATION_VARIABLE: str(folder)}


def _uuid_bytes(uuid: str) -> bytes:
    return bytes.fromhex(uuid.replace("-", ""))


def _word(value: object) -> str:
    if isinstance(value, str):
        value = value.encode()
    return "x" + value.hex() if isinstance(value, bytes) else f"{value:d}"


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
