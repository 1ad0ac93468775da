"""The test of one ordered pair, as a series of requests to helper processes."""

import os
from collections.abc import Generator
from typing import Any, NamedTuple

from .._errors import PeerError
from .._helper.process import HelperDiedError
from .model import Verdict

# These say that the GPU had no room for the test, not that the link is bad.
_NO_ROOM = {
    "CUDA_ERROR_DEVICE_UNAVAILABLE",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "CUDA_ERROR_TOO_MANY_PEERS",
    "MISSING_SYMBOL",
    "ZE_RESULT_ERROR_NOT_AVAILABLE",
    "ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
    "ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY",
}

_SHARING, _FILLING = "sharing the owner's memory", "filling a GPU's own buffer"
STEPS = {
    "ipc_open": "opening the owner's memory by IPC",
    "make_resident": "making the owner's memory resident on the accessing GPU",
    "copy_read": "reading the owner's memory by copy",
    "copy_write": "writing the owner's memory by copy",
    "kernel_read": "reading the owner's memory by kernel loads",
    "kernel_write": "writing the owner's memory by kernel stores",
}


class StepTimeoutError(PeerError):
    pass


class Request(NamedTuple):
    helper: int
    operation: str
    arguments: tuple[object, ...]


class Side(NamedTuple):
    """A GPU, and the helper that acts for it."""

    helper: int
    uuid: str

    def do(self, operation: str, *arguments: object) -> Request:
        return Request(self.helper, operation, (self.uuid, *arguments))


class Outcome(NamedTuple):
    verdict: Verdict
    #: Whether the helpers may be stuck, hold a mapping or have a sticky error.
    restart: bool


def check_pair(device_type: str, accessor: Side, owner: Side) -> Generator[Request, Any, Outcome]:
    """Each yield gives the request's result, or raises its error."""
    is_cuda = device_type == "cuda"
    if not is_cuda:
        # Level Zero shares memory within a context, so one process acts for both.
        owner = Side(accessor.helper, owner.uuid)
        try:
            yield owner.do("prepare", device_type)
        except PeerError as error:
            return Outcome(Verdict("inconclusive", f"the owner cannot be tested: {error}"), True)

    checks: list[str] = []
    mapped = problem = None
    step = _SHARING
    try:
        shared = yield owner.do("share")
        checks.append("ipc_open" if is_cuda else "make_resident")
        step = STEPS[checks[-1]]
        mapped = yield accessor.do("map_peer", shared)
        # The driver may stage a copy through the host. It cannot do that for a kernel.
        for check in ("copy_read", "copy_write", *(("kernel_read", "kernel_write") * is_cuda)):
            writing, by_kernel = check.endswith("write"), check.startswith("kernel")
            source, target = (accessor, owner) if writing else (owner, accessor)
            seed = int.from_bytes(os.urandom(8), "little")
            step = _FILLING
            yield source.do("fill", seed, False)
            yield target.do("fill", seed, True)
            checks.append(check)
            step = STEPS[check]
            yield accessor.do("transfer", mapped, writing, by_kernel)
            problem = yield target.do("compare", seed)
            if problem:
                problem = f"{step}: {problem}"
                break
        step = "releasing the owner's memory"
        yield accessor.do("unmap_peer", mapped)
    except PeerError as error:
        stuck = mapped is not None or isinstance(error, (HelperDiedError, StepTimeoutError))
        if problem:
            return Outcome(Verdict("corrupt", problem, tuple(checks)), stuck)
        return Outcome(_verdict_for(error, step, tuple(checks)), stuck)
    return Outcome(Verdict("corrupt" if problem else "verified", problem, tuple(checks)), False)


def _verdict_for(error: PeerError, step: str, checks: tuple[str, ...]) -> Verdict:
    reason = f"{step}: {error}"
    if isinstance(error, StepTimeoutError):
        if step in (_SHARING, _FILLING) and len(checks) <= 1:  # no byte has crossed the link yet
            return Verdict("inconclusive", f"a GPU is too busy to test: {reason}", checks)
        return Verdict("timeout", reason, checks)
    no_room = getattr(error, "name", None) in _NO_ROOM
    return Verdict("inconclusive" if no_room else "failed", reason, checks)
