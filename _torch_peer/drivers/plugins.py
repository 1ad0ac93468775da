"""Back ends that installed packages announce through an entry point."""

import functools
import os
from typing import Any

from _torch_peer.support.fork import unforkable

GROUP = "torch_peer.backends"


@functools.cache
def announced() -> dict[str, Any]:
    """Returns the entry point of each announced device type, not yet loaded."""
    with unforkable("an import"):
        from importlib import metadata

        # Parsing every package's entry points takes longer than the rest of a first query.
        if not any(GROUP.encode() in _listing_of(each) for each in metadata.distributions()):
            return {}
        return {entry.name: entry for entry in metadata.entry_points(group=GROUP)}


def _listing_of(package: Any) -> bytes:
    """Returns its entry_points.txt. Through `read_text`, these are a quarter of a first query."""
    folder = getattr(package, "_path", None)
    if not isinstance(folder, os.PathLike):  # it is in an archive, or has a finder of its own
        text: str = package.read_text("entry_points.txt") or ""
        return text.encode()
    path = f"{folder}/entry_points.txt"
    if not os.access(path, os.R_OK):  # most have none
        return b""
    with open(path, "rb", buffering=0) as file:
        return file.read()
