"""Whether a device can use its multi-node NVLink fabric."""

from .._backends.base import Backend
from .._backends.native import NativeBackend
from .._helper import process
from . import nvml
from .model import Fabric

# The trial starts a process, so its outcome is kept. The fabric's state is read afresh.
_handles_work: dict[str, bool] = {}


def working_fabric(
    backend: Backend, device: int, timeout: float = process.DEFAULT_TIMEOUT
) -> Fabric | None:
    """The device's fabric, if handles work on it. A plausible cluster UUID alone proves nothing."""
    if not isinstance(backend, NativeBackend) or backend.device_type != "cuda":
        return None
    uuid = backend.uuid(device)
    with nvml.session() as has_nvml:
        gpu = nvml.Gpu.with_uuid(uuid) if has_nvml else None
        fabric = None if gpu is None else gpu.fabric()
    if gpu is None or fabric is None:
        return None
    if uuid not in _handles_work:
        environment = process.environment_with(CUDA_VISIBLE_DEVICES=gpu.uuid)
        _handles_work[uuid] = process.ask_once("try_fabric_handle", [uuid], environment, timeout)
    return fabric if _handles_work[uuid] else None
