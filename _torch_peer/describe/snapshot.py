"""The machine at hand, as a file or a report holds it."""

import os
from collections.abc import Collection
from contextlib import suppress

from _torch_peer.describe.fabric import with_handles_tried
from _torch_peer.describe.links import describe
from _torch_peer.describe.machine_file import Machine
from _torch_peer.drivers import vendors
from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import DriverError
from _torch_peer.support import settings
from _torch_peer.support.arguments import Pair
from _torch_peer.support.deadline import Deadline


def snapshot(backend: Backend, deadline: Deadline, faulty: Collection[Pair] = ()) -> Machine:
    """As the driver claims it. The deadline is that of the helper which tries fabric handles."""
    topology = describe(backend, range(backend.device_count()), faulty)
    names = backend.vendor.masks if backend.vendor else vendors.masks_of(backend.device_type)
    driver = None
    if isinstance(backend, NativeBackend):
        driver = "unknown"
        with suppress(DriverError):
            driver = backend.vendor.naming.versions(backend.driver())
    return Machine(
        with_handles_tried(backend, topology, deadline),
        backend.vendor,
        settings.simulation() is not None,
        driver=driver,
        masks={name: os.environ[name] for name in names if name in os.environ},
    )
