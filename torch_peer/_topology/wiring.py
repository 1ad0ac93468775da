"""How devices are wired, apart from whether the driver grants access."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from .. import _C
from .._backends.base import Backend, Identity
from .._backends.native import NativeBackend
from .._errors import DriverError
from . import nvml
from .model import Fabric, Path


class Wiring:
    """Knows nothing beyond the devices' identities. Each vendor's subclass adds what it can."""

    def __init__(self, identities: dict[int, Identity]) -> None:
        self.identities = identities

    def printed_uuid(self, device: int) -> str | None:
        return self.identities[device].uuid

    def fabric(self, device: int) -> Fabric | None:
        return None

    def path(self, device: int, peer: int) -> Path:
        """The same both ways."""
        address = self.identities[device].pci_address
        shared = address is not None and address == self.identities[peer].pci_address
        return Path("same_card") if shared else self.path_between_cards(device, peer)

    def path_between_cards(self, device: int, peer: int) -> Path:
        return Path()

    def refusal(self, device: int, peer: int) -> str | None:
        """A key of `describe.REFUSALS`, if the driver says why it gives no access."""
        return None


class LevelZeroWiring(Wiring):
    def __init__(self, identities: dict[int, Identity], backend: NativeBackend) -> None:
        super().__init__(identities)
        self._handles = backend.handles

    def path_between_cards(self, device: int, peer: int) -> Path:
        pair = self._handles[device], self._handles[peer]
        try:
            models = _C.fabric_edges("xpu", *pair)
        except DriverError:  # the calls are experimental, and not every device is a vertex
            return Path()
        if "MDFI" in models:
            return Path("same_card")
        if any("XeLink" in model for model in models):
            # An edge through another tile has a joined name, such as MDFI-XeLink, and no count.
            return Path("xelink", models.count("XeLink") or None)
        return Path() if models else Path("pcie")


class NvmlWiring(Wiring):
    """Nothing here fails: what NVML cannot give for a GPU is unknown for that GPU alone."""

    def __init__(self, identities: dict[int, Identity], has_session: bool) -> None:
        super().__init__(identities)
        self._gpus: dict[int, nvml.Gpu] = {}
        for device, identity in identities.items():
            with suppress(DriverError):
                gpu = nvml.Gpu.with_uuid(identity.uuid) if has_session and identity.uuid else None
                if gpu is not None:
                    self._gpus[device] = gpu

    def printed_uuid(self, device: int) -> str | None:
        if device in self._gpus:
            return self._gpus[device].uuid
        uuid = self.identities[device].uuid
        if uuid is None:
            return None
        # Without NVML, only the mask tells a MIG instance from a GPU.
        is_mig = f"MIG-{uuid[:8]}" in os.environ.get("CUDA_VISIBLE_DEVICES", "")
        return f"MIG-{uuid}" if is_mig else f"GPU-{uuid}"

    def fabric(self, device: int) -> Fabric | None:
        with suppress(KeyError, DriverError):
            return self._gpus[device].fabric()
        return None

    def path_between_cards(self, device: int, peer: int) -> Path:
        known = device in self._gpus and peer in self._gpus
        return self._gpus[device].path_to(self._gpus[peer]) if known else Path()

    def refusal(self, device: int, peer: int) -> str | None:
        with suppress(KeyError, DriverError):
            return self._gpus[device].refusal(self._gpus[peer])
        return None


@contextmanager
def open_wiring(
    backend: Backend, identities: dict[int, Identity], use_nvml: bool = True
) -> Iterator[Wiring]:
    if not isinstance(backend, NativeBackend):
        yield Wiring(identities)
    elif backend.device_type == "xpu":
        yield LevelZeroWiring(identities, backend)
    else:
        with ExitStack() as stack:
            has_session = False
            with suppress(DriverError):
                has_session = use_nvml and stack.enter_context(nvml.session())
            yield NvmlWiring(identities, has_session)
