"""Back ends that installed packages announce through an entry point."""

import functools
import os
import sys
from contextlib import suppress
from typing import Any

from .._fork import unforkable

GROUP = "torch_peer.backends"


@functools.cache
def announced() -> dict[str, Any]:
    """Device type to entry point, not yet loaded."""
    if not any(_may_announce(folder) for folder in sys.path):
        return {}
    with unforkable("an import"):
        from importlib.metadata import entry_points

        return {entry.name: entry for entry in entry_points(group=GROUP)}


@functools.cache
def _may_announce(folder: str) -> bool:
    """A quick look. importlib.metadata alone takes many times longer than the first query."""
    try:
        names = os.listdir(folder or ".")
    except OSError as error:
        return isinstance(error, NotADirectoryError)  # a zip file
    for name in names:
        if not name.endswith((".dist-info", ".egg-info", "EGG-INFO")):
            continue
        path = os.path.join(folder, name, "entry_points.txt")
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            if GROUP.encode() in file.read():
                return True
    return False


# At import, when torch's own scan has just warmed the disk cache, to spare the first query.
for _folder in sys.path:
    _may_announce(_folder)
