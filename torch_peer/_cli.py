"""The parts of the command line that need torch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import torch

from _torch_peer import cli
from _torch_peer.drivers import vendors
from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.choice import any_accelerator
from _torch_peer.errors import NoDevicesError
from torch_peer._access import can_device_access_peer, peer_access_matrix
from torch_peer._backends import choice
from torch_peer._describe import topology
from torch_peer._patch import unpatched
from torch_peer._torch_private import is_built_for

Comparison = tuple[str, Callable[[], object], Callable[[], object]]


def main(argv: Sequence[str] | None = None) -> int:
    return cli.main(argv, open_backend)


def open_backend() -> Backend:
    try:
        return choice.backend_for(choice.first_type_with_devices())
    except NoDevicesError:
        # A report is wanted even of GPUs that this build of torch cannot use.
        with suppress(NoDevicesError):
            if torch.version.cuda:
                return any_accelerator(v for v in vendors.ALL if not v.serves(vars(torch.version)))
        raise


def version() -> str:
    return f"torch {torch.__version__}"


def compare(backend: Backend) -> tuple[list[str], bool | None]:
    """Lines for selfcheck, and whether our answers equal torch's. None if it has none here."""
    device_type = backend.device_type
    module = getattr(torch, device_type, None)
    if not hasattr(module, "can_device_access_peer") or not is_built_for(device_type):
        return [f"NOT COMPARED: this build of torch has no {device_type} support"], None
    if backend.vendor and not backend.vendor.serves(vars(torch.version)):
        return [f"NOT COMPARED: this build of torch is not for {backend.vendor.name}"], None
    outcomes = [(what, _try(ours), _try(theirs)) for what, ours, theirs in _comparisons(backend)]
    lines = [
        f"DIFFERENT: {what}: ours {ours!r}, torch's {theirs!r}"
        for what, ours, theirs in outcomes
        if ours != theirs
    ]
    total = f"{len(outcomes)} answers compared with torch's, {len(lines)} different"
    return [*lines, total], not lines


def _try(answer: Callable[[], object]) -> object:
    try:
        return answer()
    except Exception as error:  # equal to nothing, so it is reported as a difference
        return error


def _comparisons(backend: Backend) -> Iterator[Comparison]:
    device_type, vendor = backend.device_type, backend.vendor
    module = getattr(torch, device_type)
    machine = topology(device_type)
    matrix = peer_access_matrix(device_type)
    yield "device count", partial(len, matrix), module.device_count

    def torch_uuid(index: int) -> object:
        return vendor and vendor.naming.uuid_text(
            bytes(module.get_device_properties(index).uuid.bytes)
        )

    for index in range(len(matrix)) if vendor else ():
        ours = partial(getattr, backend.identity(index), "uuid")
        yield f"UUID of {index}", ours, partial(torch_uuid, index)

    def is_vetoed(a: int, b: int) -> bool:
        link = machine.link(a, b)
        return link.claimed and not link.access

    forms: dict[str, Callable[[int, int], object]] = {
        "can_device_access_peer": lambda a, b: can_device_access_peer(f"{device_type}:{a}", b),
        "peer_access_matrix": lambda a, b: matrix[a][b],
        "topology": lambda a, b: machine.link(a, b).claimed,
        "torch.ops": partial(torch.ops.torch_peer.can_device_access_peer, device_type),
    }
    for name, form in forms.items():
        for a, b in itertools.product(range(len(matrix)), repeat=2):
            if name != "topology" and is_vetoed(a, b):
                continue  # only `claimed` is the driver's word there
            theirs = partial(unpatched(device_type), a, b)
            yield f"{name} {a}->{b}", partial(form, a, b), theirs
