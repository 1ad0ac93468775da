"""python -m torch_peer, also installed as torch-peer."""

import argparse
import enum
import os
import sys
from collections.abc import Sequence

from .. import __version__
from .._backends import registry
from .._errors import NoDevicesError, PeerError, check_timeout
from .._links import topology
from .._verify.model import FAULTY, Verification
from .._verify.run import Limits, verify_devices
from ..sim import _launch, _machine
from . import dot, machine_json, selfcheck, text


class Exit(enum.IntEnum):
    OK = 0
    FAULT = 1
    USAGE = 2
    INCONCLUSIVE = 3
    NO_ANSWER = 4


_RENDERERS = {"text": text.render, "json": machine_json.render, "dot": dot.render}

_EXIT_CODES = """exit codes:
  0  done; with --verify, every pair that the driver claims is verified
  1  --verify found a corrupt, failed or hung pair, or selfcheck found a difference
  2  a bad argument or machine file
  3  --verify could not test some pair, or selfcheck had nothing to compare with
  4  no GPU, or the driver failed
simulate exits as its command does."""


def _seconds(value: str) -> float:
    try:
        return check_timeout(float(value))
    except (PeerError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-peer",
        description="Show which GPUs can reach each other's memory, over which links, and why not.",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"torch_peer {__version__}")
    parser.add_argument("--verify", action="store_true", help="test every pair with real transfers")
    parser.add_argument("--timeout", type=_seconds, help="seconds for --verify (default: 30)")
    parser.add_argument("--format", choices=list(_RENDERERS), help="default: text")
    commands = parser.add_subparsers(dest="command")
    simulate = commands.add_parser(
        "simulate",
        help="run a command on simulated GPUs",
        usage="torch-peer simulate MACHINE [-- COMMAND ...]",
        description="Run COMMAND on simulated GPUs. With no command, show the machine.",
    )
    simulate.add_argument(
        "machine",
        metavar="MACHINE",
        help=f"a JSON file, or one of: {', '.join(_machine.shipped_names())}",
    )
    commands.add_parser("selfcheck", help="compare our answers with torch's on this machine")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words else len(words)
    parser = build_parser()
    options, extra = parser.parse_known_args(words[:split])
    command = words[split + 1 :]
    has_flags = options.verify or options.format or options.timeout
    if options.command == "simulate" and (extra or has_flags):
        parser.error("put the command after '--', as in: simulate acs-hang -- torch-peer --verify")
    if extra or (command and options.command != "simulate"):
        parser.error(f"unrecognized arguments: {' '.join(extra or command)}")
    if options.command == "selfcheck" and has_flags:
        parser.error("selfcheck takes no options")
    if options.timeout and not options.verify:
        parser.error("--timeout applies only to --verify")
    try:
        if options.command == "simulate":
            return _simulate(options.machine, command)
        status = _selfcheck() if options.command else _report(options)
        sys.stdout.flush()
        return status
    except NoDevicesError as error:
        _complain(error)
        print(
            "There is no GPU to show. To try a simulated one: torch-peer simulate dgx1-v100",
            file=sys.stderr,
        )
    except PeerError as error:
        _complain(error)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return Exit.NO_ANSWER


def _complain(problem: object) -> None:
    print(f"torch-peer: {problem}", file=sys.stderr)


def _print(output: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(output.encode(encoding, "backslashreplace").decode(encoding))


def _simulate(machine: str, command: Sequence[str]) -> int:
    try:
        return _launch.run(_machine.load(machine), command or [sys.executable, "-m", "torch_peer"])
    except PeerError as error:
        _complain(error)
        return Exit.USAGE


def _selfcheck() -> int:
    report, same = selfcheck.run()
    _print(report)
    return {True: Exit.OK, False: Exit.FAULT, None: Exit.INCONCLUSIVE}[same]


def _report(options: argparse.Namespace) -> int:
    device_type = registry.first_type_with_devices()
    machine = topology(device_type)
    verification = _verify(device_type, options.timeout or 30.0) if options.verify else None
    _print(_RENDERERS[options.format or "text"](machine, verification))
    statuses = set() if verification is None else {verification[p].status for p in verification}
    if statuses.intersection(FAULTY):
        return Exit.FAULT
    return Exit.INCONCLUSIVE if "inconclusive" in statuses else Exit.OK


def _verify(device_type: str, timeout: float) -> Verification:
    def show(line: str) -> None:
        if sys.stderr.isatty():
            print(f"\r{line:40}\r", end="", file=sys.stderr, flush=True)

    try:
        return verify_devices(
            None,
            device_type,
            Limits.starting_now(timeout, refresh=True),  # a health check must not be stale
            lambda done, total: show(f"Testing pairs: {done} of {total}"),
        )
    finally:
        show("")
