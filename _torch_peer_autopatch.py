"""The entry points of TORCH_PEER_PATCH. Every import of torch runs this, so it loads nothing.

It stands outside the packages, so that torch can still be imported when they cannot.
"""

import os
import sys

VARIABLE = "TORCH_PEER_PATCH"

_attempted: set[str] = set()
_warned: set[str] = set()


def patch_torch() -> None:
    _patch("torch")


def patch_vllm() -> None:
    _patch("torch")  # which TORCH_DEVICE_BACKEND_AUTOLOAD=0 would leave out
    _patch("vLLM")


def patch_sglang() -> None:
    _patch("torch")
    _patch("SGLang")


def _patch(target: str) -> None:
    """It never raises: torch cannot be imported if an entry point does."""
    value = os.environ.get(VARIABLE, "").strip()
    if value in ("", "0") or target in _attempted:
        return
    if value not in ("1", "verify"):
        return _warn(f"{VARIABLE} must be 0, 1 or verify, not {value!r:.80}, so nothing is patched")
    from importlib import import_module

    verify = value == "verify"
    try:
        package = sys.modules.get("torch_peer") or import_module("torch_peer")
        # If it is still importing torch, on any thread, it calls again when it is whole.
        is_importing = getattr(package.__spec__, "_initializing", False)
        is_whole = "can_device_access_peer" in vars(package) and "__getattr__" in vars(package)
        if not (is_whole or is_importing):
            place = package.__file__ or next(iter(package.__path__))
            raise ImportError(f"'import torch_peer' finds {place}, which is not the library")
        if not is_whole or target in _attempted:
            return
        _attempted.add(target)
        if target == "torch":
            package.patch_torch(verify=verify)
        else:
            import_module(f"torch_peer.compat._{target.lower()}_plugin").install(verify)
    except Exception as error:
        _attempted.add(target)
        _warn(f"{VARIABLE} is set, but {target} is left as it is: {error}")


def _warn(message: str) -> None:
    if message in _warned:
        return
    _warned.add(message)
    try:
        from _torch_peer.support.log import warn

        warn(message)
    except Exception:  # warnings are errors, or the package is gone
        print(f"torch_peer: {message}", file=sys.stderr)
