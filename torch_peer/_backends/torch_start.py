"""Starting a device type through torch, where torch was built for it."""

from contextlib import suppress

import torch

from _torch_peer import _C
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.drivers.native import all_handles
from _torch_peer.errors import DriverError, PeerError
from _torch_peer.support.fork import unforkable
from torch_peer._torch_private import is_in_bad_fork


def start_through_torch(vendor: Vendor) -> None:
    """Torch must start too, or its check for a bad fork would miss that the driver has."""
    device_type = vendor.device_type
    # Asked first: in such a child, the lock that init() takes may be held for ever.
    if is_in_bad_fork(device_type):
        raise PeerError(
            f"torch started {device_type} before this process was forked, and cannot use it after "
            "a fork: use the 'spawn' start method, or ask with topology(fork_safe=True)"
        )
    _rehearse(vendor)
    try:
        with unforkable(f"torch.{device_type}.init"):
            getattr(torch, device_type).init()
    except PeerError:
        raise
    except Exception as error:
        raise PeerError(f"torch could not start {device_type}: {error}") from error


def _rehearse(vendor: Vendor) -> None:
    """Asks what torch is about to. It would wait with the GIL held, where no deadline can act."""
    handles = all_handles(vendor)
    with suppress(DriverError):
        _C.driver_identity(vendor.name)
        _C.current_device(vendor.name)
    for handle in handles:
        for read in (_C.name, _C.uuid, _C.total_memory, _C.is_exclusive, _C.has_context):
            # One that fails, or that this vendor lacks, must not leave the rest unasked.
            with suppress(DriverError):
                read(vendor.name, handle)
