"""Keeps the NCCL of a job's process groups off faulty pairs.

Under `verify`, the ranks meet before their first NCCL group, to test their GPUs and agree on
NCCL's variables. Before each later group, a rank only looks whether a new fault has become known.
Without `verify` the ranks do not meet, and no rank may set limits alone, so it only warns.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import NoDevicesError, PeerError
from _torch_peer.evidence import explain, known, notices
from _torch_peer.support import log
from _torch_peer.support.arguments import KeyPair
from _torch_peer.support.deadline import Deadline
from _torch_peer.support.fork import unforkable
from torch_peer._device import resolve_within
from torch_peer._protect import avoided, copies, nccl
from torch_peer._torch_private.collectives import NewGroup, existing_groups
from torch_peer._verify import request_by_variable

if TYPE_CHECKING:
    from _torch_peer.evidence.rules import Outcome
    from _torch_peer.protect.job import OwnGpus

Function = Callable[..., Any]


class _World:
    """What this rank has learnt from the others since the last `init_process_group`."""

    def __init__(self) -> None:
        #: Whether all ranks have tried to agree, which they do only once.
        self.has_met = False
        self.has_agreed = False
        #: The keys of the job's GPUs on this host.
        self.job_gpus: set[str] = set()
        #: Whether a pair of those was vetoed when the ranks agreed.
        self.had_veto = False


_world = _World()


def wrap_new_group(original: Function) -> Function:
    """Guards the function in which torch makes every process group."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def new_group(*arguments: Any, **keywords: Any) -> Any:
        global _world
        group = NewGroup.of(signature.bind(*arguments, **keywords).arguments)
        if group.is_world:
            _world = _World()
        device_type = _device_type_of_library(group.backend)
        if device_type and group.size > 1:
            _prepare_for(group, device_type)
        result = original(*arguments, **keywords)
        if device_type:
            nccl.note_start()
        return result

    return new_group


def note_existing_groups() -> None:
    """Records that NCCL may have started, if one of its groups was made while we were not there."""
    for backend_name, _ in existing_groups():
        if _device_type_of_library(backend_name):
            nccl.note_start()


def check_existing_groups() -> None:
    """Raises PeerError if an NCCL group exists and may use a faulty pair. It is no collective."""
    for backend_name, size in existing_groups():
        device_type = _device_type_of_library(backend_name)
        if device_type is None or size < 2:
            continue
        if _world.has_agreed:
            _refuse_new_faults(device_type, named_device=None)
        else:
            _test_alone(device_type)
        return


def job_has_veto(backend: Backend, also: Iterable[int]) -> bool | None:
    """Whether a pair is vetoed among the job's GPUs on this host, and the devices `also`.

    It is None unless the ranks have agreed, as only that tells which GPUs are the job's.
    """
    if not _world.has_agreed:
        return None
    if _world.had_veto:
        return True
    faults = _faults_of_job(backend, also)
    if faults:
        (accessor, owner), fault = next(iter(faults.items()))
        explain.warn_of_veto(f"GPU {accessor} to GPU {owner}", explain.reason_for(fault))
    return bool(faults)


def _device_type_of_library(backend_name: str) -> str | None:
    """None unless a group of this back end would use NCCL or its like."""
    if backend_name == "undefined":  # torch chooses by the accelerator
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator and accelerator.type in ("cuda", "xpu"):
            return accelerator.type
        return None
    if "nccl" in backend_name or "rccl" in backend_name:
        return "cuda"
    if "xccl" in backend_name:
        return "xpu"
    return None


def _prepare_for(group: NewGroup, device_type: str) -> None:
    if not avoided.is_verifying:
        _warn_of_known_faults(device_type)
    elif _world.has_met:
        _refuse_new_faults(device_type, group.device)
    else:
        _agree(group, device_type)
        # Other ranks are yet to be met, after a group that only its members make.
        _world.has_met = group.has_every_rank


def _own_gpus(device_type: str, named_device: torch.device | None, deadline: Deadline) -> OwnGpus:
    with unforkable("an import"):
        from _torch_peer.protect.job import OwnGpus

    if not torch.get_device_module(device_type).is_available():
        raise NoDevicesError(f"torch has no {device_type} device")
    backend, (index,) = resolve_within(deadline, (named_device,), device_type)
    return OwnGpus(
        backend=backend,
        device=index,
        is_named=named_device is not None,
        copied_between=copies.devices_copied_between(device_type),
    )


def _agree(group: NewGroup, device_type: str) -> None:
    """Meets the other ranks, and sets the variables on which they agree."""
    with unforkable("an import"):
        from _torch_peer.group.exchange import name_ranks
        from _torch_peer.protect import job

    deadline = request_by_variable().deadline
    store = dist.PrefixStore("torch_peer_limits", group.store)  # type: ignore[attr-defined]
    find_own_gpus = functools.partial(_own_gpus, device_type, group.device)
    try:
        agreed = job.agree(
            store,
            group.rank,
            group.size,
            find_own_gpus,
            has_started=nccl.has_started,
            deadline=deadline,
        )
    except PeerError as error:  # limits on only some ranks would hang the job, so none are set
        _warn_of_no_agreement(error)
        return
    if agreed.late_ranks:
        fault = agreed.fault or "a pair on another host is faulty"
        raise nccl.too_late(fault, who=name_ranks(list(agreed.late_ranks)))

    _world.has_agreed = True
    _world.job_gpus.update(agreed.job_gpus)
    _world.had_veto = bool(agreed.vetoed)
    fault_to_log = agreed.fault if agreed.is_first_of_host else None
    nccl.set_variables(agreed.changes, agreed.vetoed, fault_to_log)
    explain.warn_untested(agreed.untested, explain.BY_VARIABLE, "NCCL may use a pair")


def _warn_of_no_agreement(error: PeerError) -> None:
    with unforkable("an import"):
        from _torch_peer.protect import environment

    if environment.has_our_limits():
        state = "NCCL keeps the variables that were set earlier, which other hosts may lack"
    else:
        state = "nothing was set to keep NCCL off faulty pairs, if there are any"
    log.warn(
        f"{state}: {error}. Every rank needs TORCH_PEER_PATCH=verify, and must get here within "
        "TORCH_PEER_TIMEOUT of the first"
    )


def _faults_of_job(backend: Backend, also: Iterable[int]) -> dict[KeyPair, Outcome]:
    """The known faults among the job's GPUs on this host, and the devices `also`."""
    faults = known.faults_by_key(backend)
    if not faults:
        return {}
    keys = _world.job_gpus | {backend.key(index) for index in also}
    return {pair: fault for pair, fault in faults.items() if keys.issuperset(pair)}


def _refuse_new_faults(device_type: str, named_device: torch.device | None) -> None:
    """Raises PeerError if a fault that became known after the ranks met is within NCCL's reach.

    The ranks of a host read the same evidence, so they need not wait for each other.
    """
    if not notices.may_have_faults():
        return
    with unforkable("an import"):
        from _torch_peer.protect import gpus

    deadline = request_by_variable().deadline
    try:
        own = _own_gpus(device_type, named_device, deadline)
    except NoDevicesError:
        return
    if not isinstance(own.backend, NativeBackend):
        return
    # This rank may have come to more GPUs since they met.
    faults = _faults_of_job(own.backend, also=[own.device, *own.copied_between])
    in_reach = nccl.pair_in_reach(own.backend, faults, deadline)
    if in_reach:
        raise nccl.too_late(gpus.veto_in_words(in_reach, faults[in_reach]))


def _test_alone(device_type: str) -> None:
    """For a patch that comes after the groups. Any visible GPU may be another rank's."""
    count = torch.get_device_module(device_type).device_count()
    if count > 1:
        nccl.keep_off_faults(device_type, range(count))
    elif count == 1:
        log.warn_once(
            "late patch",
            "NCCL may use an untested pair, as torch was patched after its group was made: "
            "set TORCH_PEER_PATCH=verify before the job starts",
        )


def _warn_of_known_faults(device_type: str) -> None:
    if not notices.may_have_faults():
        return
    try:
        may_use_fault = _may_use_known_fault(device_type)
    except PeerError:  # torch will say what is wrong with the driver
        return
    if may_use_fault:
        log.warn_once(
            "unprotected group",
            "this host has a faulty pair of GPUs, and NCCL may use it: set "
            "TORCH_PEER_PATCH=verify, or start the job with 'torch-peer run'",
        )


def _may_use_known_fault(device_type: str) -> bool:
    """The ranks have not met, so this one can only tell the job's GPUs by what it sees."""
    deadline = request_by_variable().deadline
    backend, indices = resolve_within(deadline, None, device_type)
    if not isinstance(backend, NativeBackend):
        return False
    visible = {backend.key(index) for index in indices}
    faulty = known.faults_by_key(backend)
    if len(visible) == 1:  # each rank has a mask of its own, so any other GPU may be the job's
        of_job = [pair for pair in faulty if visible.intersection(pair)]
    else:
        of_job = [pair for pair in faulty if visible.issuperset(pair)]
    return nccl.pair_in_reach(backend, of_job, deadline) is not None
