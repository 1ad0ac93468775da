"""Turns on and off all that keeps a job's data off faulty pairs."""

from typing import Any

from _torch_peer.evidence import notices
from torch_peer import _torch_private
from torch_peer._protect import avoided, collectives
from torch_peer._protect.copies import CopyGuard

_guards = [CopyGuard(name) for name in ("cuda", "xpu") if _torch_private.is_built_for(name)]
#: Each is an owner, a name, and the function that it had.
_replaced: list[tuple[Any, str, Any]] = []
_is_on = False


def turn_on(verify: bool) -> None:
    """It may be called again, with another `verify`."""
    global _is_on
    is_new = not _is_on or verify != avoided.is_verifying
    if not _is_on:
        for owner, name, wrap in collectives.wrappers():
            _replaced.append((owner, name, getattr(owner, name)))
            setattr(owner, name, wrap(getattr(owner, name)))
    _is_on = True
    if is_new:
        _start_afresh(verify)
        collectives.check_existing_groups()


def turn_off() -> None:
    global _is_on
    _is_on = False
    for guard in _guards:
        guard.remove()
    while _replaced:
        setattr(*_replaced.pop())


def _start_afresh(verify: bool) -> None:
    avoided.forget(verify)
    for guard in _guards:
        guard.install()


def _on_new_vetoes() -> None:
    if _is_on:
        _start_afresh(avoided.is_verifying)
        if not _is_on:  # another thread undid the patch meanwhile
            turn_off()


def _on_test() -> None:
    for guard in _guards:
        guard.note_test()


notices.listeners.append(_on_new_vetoes)
notices.pass_listeners.append(_on_test)
