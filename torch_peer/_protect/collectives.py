"""Keeps NCCL off faulty pairs: in a process's own collectives, and in process groups.

NCCL reads its variables once, at a process's first communicator. RCCL and oneCCL stand in its place
on other vendors.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import NoDevicesError, PeerError
from _torch_peer.evidence import explain, known
from _torch_peer.support import log
from _torch_peer.support.deadline import Deadline
from _torch_peer.support.fork import unforkable
from torch_peer import _torch_private
from torch_peer._backends import registry
from torch_peer._device import resolve_within
from torch_peer._protect import avoided
from torch_peer._verify import judge_for_job, request_by_variable

Function = Callable[..., Any]

#: Whether this host has a vetoed pair among the job's GPUs. None unless the ranks have agreed.
job_has_veto: bool | None = None

# Whether the library may have read its variables. Torch does not tell when a group connects.
_has_started = False
# Whether the ranks of the present world have tried to agree.
_has_met = False

_TOO_LATE = (
    "{fault}. It is too late to keep NCCL off that pair, as it reads its variables only once and "
    "{who} may have a communicator already: set TORCH_PEER_PATCH=verify before the job starts, or "
    "start it with 'torch-peer run'"
)


def wrappers() -> list[tuple[Any, str, Callable[[Function], Function]]]:
    """Each is an owner, the name of one of its functions, and what wraps that function."""
    found = _torch_private.collective_functions()
    by_role = {
        "broadcast": _broadcast,
        "broadcast_out": _broadcast_out,
        "broadcast_coalesced": _broadcast_coalesced,
        "choice_of_nccl": _choice_of_nccl,
        "nccl_call": _nccl_call,
        "new_group": _new_group,
    }
    return [(owner, name, by_role[role]) for role, owner, name in found]


# Within one process, as under DataParallel. Where torch can do without NCCL, copies take its place.


def _avoids(devices: Sequence[int]) -> bool:
    """If not, the caller goes on to use NCCL."""
    global _has_started
    on_gpus = {device for device in devices if device >= 0}
    if on_gpus <= set(range(torch.cuda.device_count())) and avoided.is_avoided("cuda", on_gpus):
        return True
    _has_started = _has_started or len(on_gpus) > 1
    return False


def _broadcast(original: Function) -> Function:
    def broadcast(tensor: torch.Tensor, devices: Sequence[int]) -> Any:
        if not (tensor.is_cuda and _avoids([tensor.get_device(), *devices])):
            return original(tensor, devices)
        return [_copy_on(device, tensor) for device in devices]

    return broadcast


def _broadcast_out(original: Function) -> Function:
    def broadcast_out(tensor: torch.Tensor, out: Sequence[torch.Tensor]) -> Any:
        is_valid = all(target.is_cuda and target.shape == tensor.shape for target in out)
        if not (is_valid and tensor.is_cuda and _avoids([t.get_device() for t in (tensor, *out)])):
            return original(tensor, out)
        return [target.copy_(tensor) for target in out]

    return broadcast_out


def _broadcast_coalesced(original: Function) -> Function:
    def broadcast_coalesced(
        tensors: Sequence[torch.Tensor], devices: Sequence[int], buffer_size: int
    ) -> Any:
        is_valid = devices and all(tensor.get_device() == devices[0] for tensor in tensors)
        if not (is_valid and _avoids(devices)):
            return original(tensors, devices, buffer_size)
        return [[_copy_on(device, tensor) for tensor in tensors] for device in devices]

    return broadcast_coalesced


def _copy_on(device: int, tensor: torch.Tensor) -> torch.Tensor:
    """As NCCL's would be, a copy is no part of the autograd graph."""
    if device == tensor.get_device():
        return tensor
    return tensor.detach().to(torch.device("cuda", device))


def _choice_of_nccl(original: Function) -> Function:
    def is_available(tensors: Sequence[torch.Tensor]) -> bool:
        if not original(tensors):
            return False
        return not avoided.is_avoided("cuda", [tensor.get_device() for tensor in tensors])

    return is_available


def _nccl_call(original: Function) -> Function:
    """For torch.cuda.nccl, whose callers ask for NCCL itself."""

    def call(inputs: Sequence[torch.Tensor], *arguments: Any) -> Any:
        global _has_started
        devices = sorted({tensor.get_device() for tensor in inputs})
        if _avoids(devices):
            _limit_own_library([device for device in devices if device >= 0])
        _has_started = True
        return original(inputs, *arguments)

    return call


def _limit_own_library(indices: Sequence[int], device_type: str = "cuda") -> None:
    with unforkable("an import"):
        from _torch_peer.protect import gpus, limits

    request = request_by_variable()
    backend, _ = resolve_within(request.deadline, indices, device_type)
    if not isinstance(backend, NativeBackend):
        return
    if avoided.is_verifying:
        outcomes = judge_for_job(backend, list(itertools.permutations(indices, 2)), request)
    else:
        outcomes = known.faults(backend, indices)
    by_key = {(backend.key(a) or "", backend.key(b) or ""): f for (a, b), f in outcomes.items()}
    needed = gpus.limits_for(backend, by_key, request.deadline)
    if changes := limits.changes_for(backend.vendor, needed):
        (a, b), veto = next(item for item in outcomes.items() if item[1].rule.vetoes)
        fault = f"from {device_type}:{a} to {device_type}:{b}, {explain.reason_for(veto)}"
        if _has_started:
            raise PeerError(_TOO_LATE.format(fault=fault, who="this process"))
        _set(changes, fault)


def _set(changes: dict[str, str], fault: str | None) -> None:
    from _torch_peer.protect import limits

    limits.put_in_environment(changes)
    if changes and fault:
        log.logger().warning("torch_peer: set %s, because %s", limits.as_text(changes), fault)


# Between the ranks of a job.


def _new_group(original: Function) -> Function:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def new_group(*arguments: Any, **keywords: Any) -> Any:
        global _has_met, _has_started, job_has_veto
        group = _torch_private.NewGroup.of(signature.bind(*arguments, **keywords).arguments)
        if group.is_world:
            _has_met, job_has_veto = False, None
        device_type = _device_type_of_library(group.backend)
        if device_type and group.size > 1 and not _has_met:
            if avoided.is_verifying:
                _agree(group, device_type)
            else:
                _warn_of_known_faults(device_type)
            # Other ranks are yet to be met, after a group that only its members make.
            _has_met = group.has_every_rank
        result = original(*arguments, **keywords)
        _has_started = _has_started or device_type is not None
        return result

    return new_group


def _device_type_of_library(backend: str) -> str | None:
    """None unless a group of this back end would use NCCL or its like."""
    if backend == "undefined":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return accelerator.type if accelerator and accelerator.type in ("cuda", "xpu") else None
    if "nccl" in backend or "rccl" in backend:
        return "cuda"
    return "xpu" if "xccl" in backend else None


def _agree(group: _torch_private.NewGroup, device_type: str) -> None:
    global job_has_veto
    with unforkable("an import"):
        from _torch_peer.group.exchange import name_ranks
        from _torch_peer.protect import job

    def own_device(deadline: Deadline) -> tuple[Backend, int, bool]:
        if not torch.get_device_module(device_type).is_available():
            raise NoDevicesError(f"torch has no {device_type} device")
        backend, (index,) = resolve_within(deadline, (group.device,), device_type)
        return backend, index, group.device is not None

    deadline = request_by_variable().deadline
    store = dist.PrefixStore("torch_peer_limits", group.store)  # type: ignore[attr-defined]
    try:
        agreed = job.agree(store, group.rank, group.size, own_device, _has_started, deadline)
    except PeerError as error:
        # Limits on only some ranks would hang the job.
        log.warn(
            f"NCCL is left as it is, and may use a faulty pair: {error}. Every rank needs "
            "TORCH_PEER_PATCH=verify, and must get here within TORCH_PEER_TIMEOUT of the first"
        )
        return
    if agreed.late_ranks:
        fault = agreed.fault or "a pair on another host is faulty"
        raise PeerError(_TOO_LATE.format(fault=fault, who=name_ranks(list(agreed.late_ranks))))
    job_has_veto = agreed.fault is not None
    _set(agreed.changes, agreed.fault if agreed.is_first_of_host else None)
    explain.warn_untested(agreed.untested, explain.BY_VARIABLE, "NCCL may use a pair")


def _warn_of_known_faults(device_type: str) -> None:
    """Without `verify` the ranks do not meet, and no rank may set limits alone."""
    if not known.may_have_faults():
        return
    from _torch_peer.protect import limits

    with suppress(PeerError):  # torch will say what is wrong with the driver
        backend = registry.backend_for(device_type)
        has_faults = backend.vendor and known.faults_by_key(backend)
        if has_faults and backend.vendor and limits.in_force(backend.vendor).level is None:
            log.warn(
                "this host has a faulty pair of GPUs, and NCCL may use it: set "
                "TORCH_PEER_PATCH=verify, or start the job with 'torch-peer run'"
            )


def check_existing_groups() -> None:
    """For a patch that comes after the groups. It is no collective, so this rank tests alone."""
    global _has_started
    for backend, size in _torch_private.existing_groups():
        device_type = _device_type_of_library(backend)
        _has_started = _has_started or device_type is not None
        if not (device_type and size > 1 and avoided.is_verifying) or job_has_veto is not None:
            continue
        count = torch.get_device_module(device_type).device_count()
        if count > 1:
            return _limit_own_library(range(count), device_type)
        if count == 1:
            return log.warn_once(
                "late patch",
                "NCCL may use an untested pair, as torch was patched after its group was made: "
                "set TORCH_PEER_PATCH=verify before the job starts",
            )
