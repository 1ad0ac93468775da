"""torch-peer, the command line. Each command imports only what it needs, to start quickly."""

import argparse
import enum
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .. import __version__, built, log
from ..deadline import check_timeout
from ..errors import NoDevicesError, PeerError

if TYPE_CHECKING:
    from ..backend import Backend

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# This very copy, whatever the current folder holds.
_SHOW = f"""import sys
sys.path[0] = {os.path.dirname(_PACKAGE)!r}
from _torch_peer.cli import main
del sys.path[0]
sys.exit(main())"""


class Exit(enum.IntEnum):
    OK = 0
    FAULT = 1
    USAGE = 2
    INCONCLUSIVE = 3
    NO_ANSWER = 4


_EXIT_CODES = """exit codes:
  0  done; with --verify, every pair that the driver claims is verified
  1  --verify found a corrupt, failed or hung pair, or selfcheck found one or a difference
  2  a bad argument or machine file
  3  some pair could not be tested, or selfcheck had nothing to compare with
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
    parser.add_argument("--format", choices=["text", "json", "dot"], help="default: text")
    _add_verbose(parser, False)
    commands = parser.add_subparsers(dest="command")
    simulate = commands.add_parser(
        "simulate",
        help="run a command on simulated GPUs",
        usage="torch-peer simulate MACHINE [-- COMMAND ...]",
        description="Run COMMAND on simulated GPUs. With no command, show the machine.",
    )
    files = sorted(os.listdir(os.path.join(_PACKAGE, "sim", "shipped")))
    shipped = [name.removesuffix(".json") for name in files]
    simulate.add_argument(
        "machine",
        metavar="MACHINE",
        help=f"a JSON file, or one of: {', '.join(shipped)}",
    )
    selfcheck = commands.add_parser(
        "selfcheck", help="run the transfer test, and compare our answers with torch's"
    )
    for command in (simulate, selfcheck):
        _add_verbose(command, argparse.SUPPRESS)
    return parser


def _add_verbose(parser: argparse.ArgumentParser, default: object) -> None:
    explanation = "say which libraries are used, and why anything is unknown"
    parser.add_argument("--verbose", action="store_true", default=default, help=explanation)


def main(
    argv: Sequence[str] | None = None, open_backend: "Callable[[], Backend] | None" = None
) -> int:
    """`open_backend` is for a caller that has torch already, and may have registered back ends."""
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
        parser.error("selfcheck takes no options but --verbose")
    if options.timeout and not options.verify:
        parser.error("--timeout applies only to --verify")
    if sys.stdout is None:
        parser.error("standard output is closed")
    try:
        built(_PACKAGE, "_C")
        if options.command == "simulate":
            show = [sys.executable, "-c", _SHOW, *["--verbose"] * options.verbose]
            return _simulate(options.machine, command or show)
        from . import choice

        opener = open_backend or choice.open_backend
        with _logging(options.verbose):
            status = _selfcheck(opener) if options.command else _report(opener, options)
        sys.stdout.flush()
        return status
    except NoDevicesError as error:
        _complain(error)
        print(
            "There is no GPU to show. To try a simulated one: torch-peer simulate dgx1-v100",
            file=sys.stderr,
        )
    except (PeerError, ImportError) as error:
        _complain(error)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        _complain(error)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit fails again
    return Exit.NO_ANSWER


def _complain(problem: object) -> None:
    print(f"torch-peer: {problem}", file=sys.stderr)


def _print(output: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(output.encode(encoding, "backslashreplace").decode(encoding))


@contextmanager
def _logging(verbose: bool) -> Iterator[None]:
    handler, level = logging.StreamHandler(), log.logger().level
    handler.setFormatter(logging.Formatter("torch-peer: %(message)s"))
    log.logger().addHandler(handler)
    log.logger().setLevel(logging.DEBUG if verbose else level)
    try:
        yield
    finally:
        log.logger().removeHandler(handler)
        log.logger().setLevel(level)


def _simulate(machine: str, command: Sequence[str]) -> int:
    from ..sim import launch, machines

    try:
        return launch.run(machines.load(machine), command)
    except PeerError as error:
        _complain(error)
        return Exit.USAGE


def _selfcheck(open_backend: "Callable[[], Backend]") -> int:
    from ..verify.rules import Request
    from . import selfcheck

    try:
        Request.by_variable()
    except PeerError as error:
        _complain(error)
        return Exit.USAGE
    report, outcome = selfcheck.check(open_backend)
    _print(report)
    return {True: Exit.OK, False: Exit.FAULT, None: Exit.INCONCLUSIVE}[outcome]


def _report(open_backend: "Callable[[], Backend]", options: argparse.Namespace) -> int:
    from .. import machine_file
    from . import dot, report, text

    if options.verify:
        machine, verification, problem = report.verified(open_backend, options.timeout or 30.0)
    else:
        machine, verification, problem = report.plain(open_backend())
    if options.format == "json":
        _print(machine_file.dump(machine))
    else:
        _print((dot if options.format == "dot" else text).render(machine, verification))
    if problem:
        _complain(problem)
    statuses = {verdict.status for verdict in machine.verdicts.values()}
    if statuses - {"verified", "unsupported", "inconclusive"}:
        return Exit.FAULT
    return Exit.INCONCLUSIVE if "inconclusive" in statuses or problem else Exit.OK
