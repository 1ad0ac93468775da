"""Starting a device type through torch, where torch was built for it."""

from typing import Any

from .._errors import PeerError
from .._fork import unforkable
from .native import all_handles


def start_through_torch(device_type: str, module: Any) -> None:
    """Torch must start the driver itself, or its check for a bad fork would miss it."""
    # Asked first: in such a child, the lock that init() takes may be held for ever.
    if module._is_in_bad_fork():
        raise PeerError(
            f"torch started {device_type} before this process was forked, and cannot use it after "
            "a fork: use the 'spawn' start method, or ask with topology(fork_safe=True)"
        )
    try:
        with unforkable(f"torch.{device_type}.init"):
            module.init()
    except PeerError:
        raise
    except Exception as error:
        all_handles(device_type)  # the driver's own error, if it has one, says more
        raise PeerError(f"torch could not start {device_type}: {error}") from error
