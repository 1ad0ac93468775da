"""torch-peer, the command line. Each command imports only what it needs, to start quickly."""

import argparse
import enum
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from _torch_peer import __version__, built
from _torch_peer.errors import MachineFileError, NoDevicesError, NoSuchSetError, PeerError
from _torch_peer.support import log, settings
from _torch_peer.support.arguments import check_timeout
from _torch_peer.support.deadline import Deadline

if TYPE_CHECKING:
    from _torch_peer.drivers.backend import Backend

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


_STATUSES = {True: Exit.OK, False: Exit.FAULT, None: Exit.INCONCLUSIVE}
_EXIT_CODES = """exit codes:
  0  done; with --verify, every pair that the driver claims is verified
  1  a pair is corrupt, failed or hung; check found a fault; select found no such set; or
     selfcheck found a difference
  2  a bad argument or machine file
  3  something could not be read, tested or measured, or selfcheck had nothing to compare with
  4  no GPU, or the driver failed
run and simulate exit as their command does."""
#: The options that each command takes, whether before or after its name.
_OPTIONS = {
    "selfcheck": (),
    "check": ("measure", "timeout", "format"),
    "select": ("verify", "timeout"),
    "run": ("timeout",),
}


def _count(value: str) -> int:
    if not (value.isascii() and value.isdecimal() and len(value) < 10 and int(value) > 0):
        raise argparse.ArgumentTypeError(f"it must be a whole number from 1, not {value[:80]!r}")
    return int(value)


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
    parser.add_argument("--measure", action="store_true", help="time copies over every pair")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        help="seconds in all (default: 30 for --verify, and 60 more for --measure)",
    )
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
        help="a JSON file, a file with a pasted table such as that of the vendor's topology tool, "
        f"- for standard input, or one of: {', '.join(shipped)}",
    )
    selfcheck = commands.add_parser(
        "selfcheck", help="run the transfer test, and compare our answers with torch's"
    )
    # An option that is not given here must not undo the same one before the command's name.
    later: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}
    check = commands.add_parser("check", help="say whether this node is healthy", **later)
    check.add_argument(
        "--expect",
        metavar="FILE",
        default=None,
        help="a known-good node's 'torch-peer --format json'",
    )
    check.add_argument("--measure", action="store_true", help="judge speeds and error counters too")
    check.add_argument(
        "--timeout", type=_seconds, help="seconds in all (default: 60, or 120 with --measure)"
    )
    check.add_argument("--format", choices=["text", "json"], help="default: text")
    select = commands.add_parser(
        "select", help="print the mask that leaves the best COUNT GPUs visible", **later
    )
    select.add_argument("count", metavar="COUNT", type=_count)
    select.add_argument(
        "--verify", action="store_true", help="test every pair, and avoid faulty ones"
    )
    select.add_argument("--timeout", type=_seconds, help="seconds in all (default: 60)")
    run = commands.add_parser(
        "run",
        help="test the GPUs, and run a command that stays off their faulty pairs",
        usage="torch-peer run [--timeout SECONDS] -- COMMAND ...",
        description="Test the visible GPUs, set the variables that keep torch's copies and NCCL "
        "off any faulty pair, and become COMMAND.",
        **later,
    )
    run.add_argument(
        "--timeout", type=_seconds, help="seconds for the test (default: TORCH_PEER_TIMEOUT, or 30)"
    )
    for command in (simulate, selfcheck, check, select, run):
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
    flags = [name for name in ("verify", "measure", "timeout", "format") if getattr(options, name)]
    if options.command == "simulate" and (extra or flags):
        parser.error("put the command after '--', as in: simulate acs-hang -- torch-peer --verify")
    if options.command == "run" and (extra or not command):
        parser.error("put the command after '--', as in: run -- python train.py")
    if extra or (command and options.command not in ("simulate", "run")):
        parser.error(f"unrecognized arguments: {' '.join(extra or command)}")
    if not set(allowed := _OPTIONS.get(options.command, flags)).issuperset(flags):
        names = ", ".join(f"--{name}" for name in (*allowed, "verbose"))
        parser.error(f"{options.command} takes no options but {names}")
    if options.format == "dot" and (options.command or options.measure):
        parser.error("--format dot draws only links, and the verdicts of --verify")
    if options.timeout and not (options.verify or options.measure or options.command):
        parser.error("--timeout applies only to --verify and --measure")
    if sys.stdout is None and options.command != "run":
        parser.error("standard output is closed")
    try:
        built(_PACKAGE, "_C")
        if options.command == "simulate":
            show = [sys.executable, "-c", _SHOW, *["--verbose"] * options.verbose]
            return _simulate(options.machine, command or show)
        from _torch_peer.cli import choice

        opener = open_backend or choice.open_backend
        with _logging(options.verbose):
            if options.command == "run":
                return _run(command, options.timeout)
            commands = {"selfcheck": _selfcheck, "check": _check, "select": _select}
            status = commands.get(options.command, _report)(opener, options)
        sys.stdout.flush()
        return status
    except NoDevicesError as error:
        _complain(error)
        print(
            "There is no GPU to show. To try a simulated one: torch-peer simulate dgx1-v100",
            file=sys.stderr,
        )
    except MachineFileError as error:
        _complain(error)
        return Exit.USAGE
    except NoSuchSetError as error:
        _complain(error)
        return Exit.FAULT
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
        with warnings.catch_warnings():
            # A line of our source would mean nothing to the user of a command.
            warnings.showwarning = lambda message, *_: _complain(
                str(message).removeprefix("torch_peer: ")
            )
            yield
    finally:
        log.logger().removeHandler(handler)
        log.logger().setLevel(level)


def _simulate(machine: str, command: Sequence[str]) -> int:
    from _torch_peer.sim import launch, machines

    try:
        loaded = machines.load_standard_input() if machine == "-" else machines.load(machine)
        return launch.run(loaded, command)
    except PeerError as error:
        _complain(error)
        return Exit.USAGE


def _run(command: Sequence[str], timeout: float | None) -> int:
    from _torch_peer.cli import run
    from _torch_peer.evidence.request import Request

    try:
        by_variable = Request.by_variable().deadline  # which the command will read too
    except PeerError as error:
        _complain(error)
        return Exit.USAGE
    return run.run(command, Deadline(timeout) if timeout else by_variable)


def _selfcheck(open_backend: "Callable[[], Backend]", options: argparse.Namespace) -> int:
    from _torch_peer.cli import selfcheck
    from _torch_peer.evidence.request import Request

    try:
        Request.by_variable()
    except PeerError as error:
        _complain(error)
        return Exit.USAGE
    report, outcome = selfcheck.check(open_backend)
    _print(report)
    return _STATUSES[outcome]


def _report(open_backend: "Callable[[], Backend]", options: argparse.Namespace) -> int:
    if options.verify or options.measure:
        from _torch_peer.cli import node

        timeout = options.timeout or 30.0 * options.verify + 60.0 * options.measure
        output, outcome, problem = node.report(
            open_backend, timeout, options.verify, options.measure, options.format
        )
        _print(output)
        if problem:
            _complain(problem)
        return _STATUSES[outcome]
    from _torch_peer.cli import dot, text
    from _torch_peer.describe import machine_file
    from _torch_peer.describe.snapshot import snapshot
    from _torch_peer.evidence import known

    backend = open_backend()
    faults = known.faults(backend, range(backend.device_count()))
    machine = snapshot(backend, Deadline(settings.DRIVER_START_SECONDS), faults)
    if options.format == "json":
        _print(machine_file.dump(machine))
    elif options.format == "dot":
        _print(dot.render(machine, faults))
    else:
        _print(text.render(machine, None, faults))
    return Exit.OK


def _check(open_backend: "Callable[[], Backend]", options: argparse.Namespace) -> int:
    from _torch_peer.cli import node
    from _torch_peer.sim import machines

    known_good = None
    if options.expect is not None:  # not a pasted table, which has no identities to compare
        try:
            known_good = machines.load_file(options.expect, machines.parse).topology
        except MachineFileError as error:
            hint = "--expect takes a good node's 'torch-peer --format json'"
            raise MachineFileError(f"{error}\n{hint}") from None
    timeout = options.timeout or 60.0 * (1 + options.measure)
    output, outcome = node.check(open_backend, timeout, options.measure, known_good, options.format)
    _print(output)
    return _STATUSES[outcome]


def _select(open_backend: "Callable[[], Backend]", options: argparse.Namespace) -> int:
    from _torch_peer.cli import layout, select

    arguments, doubt = (open_backend, options.count, options.timeout or 60.0), None
    if options.verify:
        line, doubt = select.by_test(*arguments)
    else:
        line = select.by_what_is_known(*arguments)
    _print(line)
    if settings.simulation():
        _complain(layout.SIMULATED)
    if doubt:
        _complain(f"the set rests on the driver's word, as it could not be tested: {doubt}")
    return Exit.INCONCLUSIVE if doubt else Exit.OK
