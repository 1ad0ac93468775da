"""The machine at hand, as a file or a report holds it."""

import os
from collections.abc import Collection

from . import host, vendors
from .arguments import Pair
from .backend import Backend
from .deadline import Deadline
from .describe import describe
from .fabric import with_handles_tried
from .machine_file import Machine
from .native import NativeBackend


def snapshot(backend: Backend, deadline: Deadline, faulty: Collection[Pair] = ()) -> Machine:
    """As the driver claims it. The deadline is that of the helper which tries fabric handles."""
    topology = describe(backend, range(backend.device_count()), faulty)
    names = backend.vendor.masks if backend.vendor else vendors.masks_of(backend.device_type)
    return Machine(
        with_handles_tried(backend, topology, deadline),
        backend.vendor,
        host.simulation() is not None,
        driver=backend.driver_version() if isinstance(backend, NativeBackend) else None,
        masks={name: os.environ[name] for name in names if name in os.environ},
    )
