"""Back ends that installed packages announce through an entry point."""

import functools
import os
import sys
from typing import Any

from .._fork import unforkable

GROUP = "torch_peer.backends"


@functools.cache
def announced() -> dict[str, Any]:
    """Device type to entry point, not yet loaded."""
    if not any(_may_announce(folder or ".") for folder in sys.path):
        return {}
    with unforkable("an import"):
        from importlib.metadata import entry_points

        return {entry.name: entry for entry in entry_points(group=GROUP)}


def _may_announce(folder: str) -> bool:
    """A quick look. importlib.metadata alone takes many times longer than the first query."""
    try:
        names = os.listdir(folder)
    except OSError as error:
        return isinstance(error, NotADirectoryError)  # a zip file
    for name in names:
        if not name.endswith((".dist-info", ".egg-info", "EGG-INFO")):
            continue
        path = f"{folder}/{name}/entry_points.txt"
        if os.access(path, os.R_OK):
            with open(path, "rb", buffering=0) as file:
                if GROUP.encode() in file.read():
                    return True
    return False
