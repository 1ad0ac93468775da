"""The one logger, and warnings. What helps to explain a result is logged at DEBUG."""

import logging
import sys
import warnings

from .errors import PeerWarning

_PACKAGES = ("torch_peer", "_torch_peer")

logger = logging.getLogger("torch_peer")


def warn(message: str) -> None:
    """Gives a PeerWarning, at the line of the user's code that called us."""
    frame, depth = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _PACKAGES:
        frame, depth = frame.f_back, depth + 1
    warnings.warn(f"torch_peer: {message}", PeerWarning, stacklevel=depth)
