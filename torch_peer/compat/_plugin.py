"""Puts our helpers in place of a framework's, in a running process."""

import functools
import importlib
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch.distributed as dist

from _torch_peer.errors import PeerError
from _torch_peer.evidence import explain
from _torch_peer.evidence.request import Request
from _torch_peer.support import log
from torch_peer import _patch
from torch_peer._device import DeviceLike
from torch_peer.compat import _shared
from torch_peer.distributed import GroupTopology, _agree

Function = Callable[..., Any]

#: The group and device of the communicator that is being set up on this thread.
_setting_up: ContextVar[tuple[Any, DeviceLike] | None] = ContextVar("setting_up", default=None)
#: By group, and by whether it was tested. A framework asks many times, also while it loads a model.
_agreed: MutableMapping[Any, dict[bool, GroupTopology | None]] = weakref.WeakKeyDictionary()


def module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise _not_recognised(f"{name} cannot be imported: {error}") from error


def recognised(owner: Any, name: str, *parameters: str, may_have_more: bool = False) -> Any:
    """One of the framework's functions, which must have these parameters."""
    function = getattr(owner, name, None)
    if not callable(function):
        raise _not_recognised(f"{owner.__name__} has no {name}")
    found = tuple(inspect.signature(function).parameters)
    if (found[: len(parameters)] if may_have_more else found) != parameters:
        raise _not_recognised(f"its {name} takes ({', '.join(found)})")
    return function


def _not_recognised(why: str) -> PeerError:
    return PeerError(f"the helpers of this release are not those that torch_peer knows: {why}")


def note_patched(framework: str) -> None:
    """Its ranks now agree through our helpers, so torch's query may answer pair by pair again."""
    _patch.asking_rank_by_rank.discard(framework)


def replace_everywhere(replacements: Mapping[Function, Function]) -> None:
    """Also in the modules that have imported them by name."""
    by_id = {id(theirs): ours for theirs, ours in replacements.items()}
    for loaded in list(sys.modules.values()):
        if issubclass(type(loaded), ModuleType):
            # Not vars(), which would make a lazy module load.
            names = object.__getattribute__(loaded, "__dict__")
            for name, value in list(names.items()):
                if id(value) in by_id:
                    names[name] = by_id[id(value)]


def noting_group(set_up: Function) -> Function:
    """Lets `can_p2p` know the group, which its own arguments do not tell."""
    signature = inspect.signature(set_up)

    @functools.wraps(set_up)
    def noted(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords).arguments
        token = _setting_up.set((given["group"], given["device"]))
        try:
            return set_up(*arguments, **keywords)
        finally:
            _setting_up.reset(token)

    return noted


def can_p2p(rank: int, world_size: int, verify: bool, translate: Any = list) -> bool:
    """In a communicator's set-up it is a collective, so it is about the ranks' real GPUs."""
    setting_up = _setting_up.get()
    if setting_up is None:
        return _shared.all_reach_each_other(rank, world_size, verify, translate)
    return all_peers(*setting_up, verify)


def all_peers(group: Any, device: DeviceLike, verify: bool) -> bool:
    """The group's first rank says why not."""
    group = group or dist.group.WORLD
    peers = agree(group, device, verify)
    if peers is None:
        return False
    if not peers.all_peers and group.rank() == 0:
        pairs = itertools.permutations(range(group.size()), 2)
        a, b = next(pair for pair in pairs if not peers.can_access(*pair))
        reason = peers.reason(a, b)
        log.logger().warning("torch_peer: rank %d cannot reach rank %d: %s", a, b, reason)
    return peers.all_peers


def agree(group: Any, device: DeviceLike, verify: bool) -> GroupTopology | None:
    """None on every rank if it fails: the framework would have started without us."""
    known = _agreed.setdefault(group or dist.group.WORLD, {})
    if verify not in known:
        deadline = Request.by_variable().deadline
        try:
            known[verify] = _agree(group, device, verify, deadline, explain.BY_VARIABLE)
        except PeerError as error:
            known[verify] = None
            log.warn(f"peer access is unknown, so the framework is told not to use it: {error}")
    return known[verify]


def has_veto(group: Any, device: DeviceLike, verify: bool) -> bool:
    """A collective. Whether the group must not use peer memory that the drivers offer."""
    peers = agree(group, device, verify)
    return peers is None or peers.first_veto() is not None


def on_fast_links(physical_ids: Sequence[int], verify: bool) -> bool:
    """The frameworks may list a GPU twice, and do not expect an error for it."""
    if len(set(physical_ids)) < len(physical_ids):
        return False
    setting_up = _setting_up.get()
    if setting_up is None:
        return _shared.all_on_fast_links(physical_ids, verify)
    return all_peers(*setting_up, verify) and _shared.all_wired_by_fast_links(physical_ids)
