"""Compares our answers with torch's on the machine at hand."""

import itertools
import platform
from collections.abc import Callable, Iterator
from functools import partial

import torch

from .. import _C, __version__
from .._access import can_device_access_peer, peer_access_matrix
from .._backends import registry
from .._backends.base import visibility
from .._backends.native import NativeBackend, dashed
from .._host import simulation
from .._links import topology
from .labels import printable
from .text import SIMULATED

Comparison = tuple[str, Callable[[], object], Callable[[], object]]


def run() -> tuple[str, bool | None]:
    """The report, and whether everything agrees. None if torch has no answers here."""
    device_type = registry.first_type_with_devices()
    backend = registry.backend_for(device_type)
    machine = topology(device_type)
    lines = [SIMULATED] if simulation() else []
    lines += [
        f"torch_peer {__version__}, torch {torch.__version__}, Python {platform.python_version()}",
        f"system: {platform.system()} {platform.release()} {platform.machine()}",
        f"answered by: {backend.source}{visibility(device_type)}",
    ]
    if isinstance(backend, NativeBackend):
        lines.append(f"driver: {_C.driver_identity(device_type)}")
    lines += [f"{device_type}:{d.index}: {printable(d.name)}" for d in machine.devices]

    module = getattr(torch, device_type, None)
    if not hasattr(module, "can_device_access_peer") or not _is_built_for(device_type):
        lines.append(f"NOT COMPARED: this build of torch has no {device_type} support")
        return "\n".join(lines), None
    outcomes = [
        (what, _try(ours), _try(theirs)) for what, ours, theirs in _comparisons(device_type)
    ]
    differences = [outcome for outcome in outcomes if outcome[1] != outcome[2]]
    lines += [
        f"DIFFERENT: {what}: ours {ours!r}, torch's {theirs!r}"
        for what, ours, theirs in differences
    ]
    lines.append(f"{len(outcomes)} answers compared with torch's, {len(differences)} different")
    return "\n".join(lines), not differences


def _is_built_for(device_type: str) -> bool:
    return bool(getattr(getattr(torch, device_type), "_is_compiled", lambda: True)())


def _try(answer: Callable[[], object]) -> object:
    try:
        return answer()
    except Exception as error:  # equal to nothing, so it is reported as a difference
        return error


def _comparisons(device_type: str) -> Iterator[Comparison]:
    module = getattr(torch, device_type)
    machine = topology(device_type)
    matrix = peer_access_matrix(device_type)
    yield "device count", partial(len, matrix), module.device_count

    def torch_uuid(index: int) -> str:
        uuid = bytes(module.get_device_properties(index).uuid.bytes)
        return dashed(uuid[::-1] if device_type == "xpu" else uuid)

    if isinstance(registry.backend_for(device_type), NativeBackend):
        for device in machine.devices:
            ours = partial(str, (device.uuid or "")[-36:])
            yield f"UUID of {device.index}", ours, partial(torch_uuid, device.index)

    forms: dict[str, Callable[[int, int], object]] = {
        "can_device_access_peer": lambda a, b: can_device_access_peer(f"{device_type}:{a}", b),
        "peer_access_matrix": lambda a, b: matrix[a][b],
        "topology": lambda a, b: machine.link(a, b).access,
        "torch.ops": partial(torch.ops.torch_peer.can_device_access_peer, device_type),
    }
    for name, form in forms.items():
        for a, b in itertools.product(range(len(matrix)), repeat=2):
            theirs = partial(module.can_device_access_peer, a, b)
            yield f"{name} {a}->{b}", partial(form, a, b), theirs
