"""Back ends that installed packages announce through an entry point."""

import functools
from typing import Any

from _torch_peer.support.fork import unforkable

GROUP = "torch_peer.backends"


@functools.cache
def announced() -> dict[str, Any]:
    """Device type to entry point, not yet loaded."""
    with unforkable("an import"):
        from importlib.metadata import entry_points

        return {entry.name: entry for entry in entry_points(group=GROUP)}
