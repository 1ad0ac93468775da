"""torch-peer run: tests the visible GPUs, protects a command from their faults, and becomes it."""

import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence

from _torch_peer.cli import choice
from _torch_peer.cli.labels import printable
from _torch_peer.cli.layout import listed
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import PeerError
from _torch_peer.evidence import explain
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.protect import gpus, limits
from _torch_peer.support import settings
from _torch_peer.support.arguments import KeyPair
from _torch_peer.support.deadline import Background, Deadline

_PATCH = {settings.PATCH: "verify"}
# As a shell gives them.
_CANNOT_RUN, _NOT_FOUND = 126, 127


def run(command: Sequence[str], deadline: Deadline) -> int:
    """It returns only if the command cannot be started."""
    program = command[0]
    if not shutil.which(program):
        is_there = os.sep in program and os.path.exists(program)
        _say(f"cannot run {program!r}: {'it is no program' if is_there else 'it was not found'}")
        return _CANNOT_RUN if is_there else _NOT_FOUND

    try:
        summary, changes = _test(deadline)
    except PeerError as error:  # the job may not need the GPUs, and will test those that it uses
        summary, changes = f"no GPU was tested: {error}", {}
    limits.put_in_environment(changes)
    os.environ.update(_PATCH)
    _say("SIMULATED: " * bool(settings.simulation()) + summary)
    _say(f"running with {limits.as_text(changes | _PATCH)}")

    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(program, list(command))
    except OSError as error:
        _say(f"cannot run {program!r}: {error.strerror}")
        return _CANNOT_RUN


def _test(deadline: Deadline) -> tuple[str, dict[str, str]]:
    """What it found, and the variables that the collective library still needs."""
    backend = Background(choice.open_without_torch).result(deadline, "the GPU driver did not start")
    index_of = Background(lambda: gpus.indices_by_key(backend)).result(deadline)
    # The job has not started, so a context cannot lock it out of an exclusive GPU.
    request = Request.within(deadline)._replace(may_take_exclusive=True)
    outcomes = gpus.judge_visible(backend, range(backend.device_count()), request)
    needed = gpus.limits_for(backend, outcomes, deadline)
    return _summary(backend, index_of, outcomes), limits.changes_for(backend.vendor, needed)


def _summary(
    backend: NativeBackend, index_of: Mapping[str, int], outcomes: Mapping[KeyPair, Outcome]
) -> str:
    count = backend.device_count()
    devices = f"{count} {backend.device_type} device{'s' * (count > 1)}"
    claimed = {pair: f for pair, f in outcomes.items() if f.cause is not Cause.NO_ACCESS}
    if not claimed:
        return f"{devices}, and no pair with peer access to test"
    verified = sum(outcome.cause is Cause.PASSED for outcome in claimed.values())
    parts = [f"{devices}, {verified} of {len(claimed)} pairs verified"]
    faulty = [(index_of[a], index_of[b]) for (a, b), f in claimed.items() if f.is_fault]
    if faulty:
        parts.append(f"faulty: {listed(faulty)} ('torch-peer' says why)")
    untested = [outcome for outcome in claimed.values() if outcome.is_untested]
    if untested:
        parts.append(f"untested: {explain.verdict_of(untested[0], explain.BY_FLAG).reason}")
    return "; ".join(parts)


def _say(line: str) -> None:
    """Standard output is the command's."""
    if sys.stderr:
        print(f"torch-peer: {printable(line)}", file=sys.stderr, flush=True)
