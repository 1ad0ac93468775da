"""Can this GPU reach that GPU's memory? One answer for every device type in PyTorch."""

import importlib as _importlib
import typing as _typing

from . import _extension  # noqa: F401  (first: it explains an unsupported torch or a missing build)
from ._access import (
    can_device_access_peer,
    disable_peer_access,
    enable_peer_access,
    peer_access_matrix,
    supports_peer_atomics,
)
from ._backends.registry import register_backend
from ._errors import InvalidDeviceError, PeerError
from ._fork import unforkable as _unforkable
from ._links import is_fully_connected, supports_fabric, topology
from ._patch import patch_torch
from ._proof import verify_peer_access

if _typing.TYPE_CHECKING:
    from ._topology.model import Topology
    from ._verify.model import Verification

__version__ = "0.1.0"

__all__ = [
    "InvalidDeviceError",
    "PeerError",
    "Topology",
    "Verification",
    "can_device_access_peer",
    "disable_peer_access",
    "enable_peer_access",
    "is_fully_connected",
    "patch_torch",
    "peer_access_matrix",
    "register_backend",
    "supports_fabric",
    "supports_peer_atomics",
    "topology",
    "verify_peer_access",
]

_LAZY_CLASSES = {"Topology": "._topology.model", "Verification": "._verify.model"}


def __getattr__(name: str) -> _typing.Any:
    if name not in ("compat", "distributed", *_LAZY_CLASSES):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _unforkable("an import"):
        module = _importlib.import_module(_LAZY_CLASSES.get(name, f".{name}"), __name__)
    return getattr(module, name) if name in _LAZY_CLASSES else module
