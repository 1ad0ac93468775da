"""NVLink, NVSwitch and the multi-node fabric, as NVML shows them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from _torch_peer.drivers.interface.links import (
    ErrorCount,
    FabricTerms,
    FastLink,
    Links,
    Trait,
    Wiring,
)
from _torch_peer.drivers.interface.naming import Identity
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.drivers.vendors.nvidia.lazy_nvml import load_nvml
from _torch_peer.errors import DriverError, ErrorKind
from _torch_peer.model.topology import LOST, Fabric, Link
from _torch_peer.support import log

if TYPE_CHECKING:
    from _torch_peer.drivers.vendors.nvidia.nvml import NvmlGpu


_LINK_ERRORS = "look for Xid errors in the kernel log, and at 'nvidia-smi nvlink -e'"
_REFUSALS = {
    "chipset": "the driver does not support peer access on this chipset",
    "gpu": "the driver does not support peer access on this GPU model",
    "topology": "the GPUs are under different I/O hubs, and this chipset cannot route between them",
    "disabled": "peer access is switched off by a driver setting (NVreg_RegistryDwords)",
    "unsupported": "the driver does not support peer access between these two GPUs",
    "mig": "a MIG instance has peers only on its own GPU, and only from driver R570",
}
_MANAGER = "look at nvidia-fabricmanager, which on a rack runs in the switch trays"
_FABRIC_STATE = "read the Fabric section of 'nvidia-smi -q'"
_TRAITS = {
    "exclusive": Trait(),
    "links_asleep": Trait(),
    "mps": Trait(),
    "fabric_failed": Trait(
        f"failed to join the NVLink fabric: {_MANAGER}",
        finding="fabric_failed",
        remedy=f"{_FABRIC_STATE}, and restart the manager",
    ),
    "fabric_pending": Trait(
        f"is still waiting to join the NVLink fabric: {_MANAGER}",
        finding="fabric_pending",
        remedy="check again once the manager has started",
    ),
    "fabric_degraded": Trait(
        f"reports a degraded or misconfigured NVLink fabric: {_MANAGER}",
        finding="fabric_degraded",
        remedy=f"{_FABRIC_STATE}; {_LINK_ERRORS}",
    ),
    "no_imex": Trait(
        "cannot use fabric handles: look at the nvidia-imex daemon, and at access to "
        "/dev/nvidia-caps-imex-channels",
        finding="fabric_handles",
        remedy="nothing, if no job spans hosts",
    ),
}
_SPLIT_ADVICE = (
    "To try: put the hosts in one IMEX domain (see 'nvidia-imex-ctl -N'), and give the pods one "
    "IMEX channel, as a ComputeDomain does"
)


def _label(link: Link) -> tuple[str, str, str]:
    return f"NV{link.count or ''}", "NVn", "n bonded NVLinks, direct or through NVSwitch"


_FAST_LINKS = {
    "nvlink": FastLink(_label, f"{_LINK_ERRORS}; reseat the NVLink bridge, if there is one"),
    "nvswitch": FastLink(
        _label, f"{_LINK_ERRORS}; read the log of nvidia-fabricmanager", hub="NVSwitch"
    ),
}


class NvidiaLinks(Links):
    fast_links = _FAST_LINKS
    refusals = _REFUSALS
    traits = _TRAITS
    reports_pcie_paths = True
    peer_limit = 8
    fabric = FabricTerms("NVLink fabric", "nvswitch", "no_imex", _SPLIT_ADVICE)

    @contextmanager
    def wiring(self, identities: Mapping[int, Identity]) -> Iterator[Wiring]:
        with ExitStack() as stack:
            yield _NvmlWiring(self.vendor, identities, stack)


class _NvmlWiring(Wiring):
    """What NVML cannot give for a GPU is unknown for that GPU alone."""

    def __init__(
        self, vendor: Vendor, identities: Mapping[int, Identity], session: ExitStack
    ) -> None:
        super().__init__(identities)
        self._vendor = vendor
        self._gpus: dict[int, NvmlGpu] = {}
        self._failures: dict[int, DriverError] = {}
        self._fabric_states: dict[int, Fabric | str | DriverError | None] = {}
        try:
            session.enter_context(load_nvml().session())
        except DriverError as error:
            # Whatever NVML says at its start, it does not say which GPU it means.
            kind = ErrorKind.OTHER if error.kind == ErrorKind.LOST else error.kind
            failure = DriverError(f"NVML cannot be used: {error}", error.name, kind)
            self._failures = dict.fromkeys(identities, failure)
            return
        for device, identity in identities.items():
            try:
                self._gpus[device] = load_nvml().NvmlGpu.find(
                    identity.key or "", identity.pci_address
                )
            except DriverError as error:
                self._failures[device] = error

    def printed_uuid(self, device: int) -> str | None:
        if device in self._gpus:
            return self._gpus[device].uuid
        key = self.identities[device].key
        return key and self._vendor.naming.printed_name(key)

    def fabric(self, device: int) -> Fabric | None:
        state = self._fabric_state(device)
        return None if isinstance(state, (str, DriverError)) else state

    def failure(self, device: int) -> DriverError | None:
        state = self._fabric_state(device)
        return state if isinstance(state, DriverError) else None

    def traits(self, device: int) -> tuple[str, ...]:
        state = self._fabric_state(device)
        if isinstance(state, DriverError):
            return (LOST,) if state.kind == ErrorKind.LOST else ()
        if isinstance(state, str):
            return (state,)
        return ("fabric_degraded",) if self._gpus[device].is_fabric_degraded else ()

    def switch_links(self, device: int) -> int | None:
        return self._gpus[device].switch_links() if device in self._gpus else None

    def error_counts(self, device: int) -> dict[str, ErrorCount]:
        with suppress(KeyError, DriverError):
            return self._gpus[device].error_counts()
        return {}

    def _fabric_state(self, device: int) -> Fabric | str | DriverError | None:
        if device not in self._fabric_states:
            try:
                state = self._failures.get(device) or self._gpus[device].fabric_state()
            except DriverError as error:
                log.debug("The fabric of device %d is unknown: %s", device, error)
                state = error
            self._fabric_states[device] = state
        return self._fabric_states[device]

    def route_between_cards(self, device: int, peer: int) -> Link:
        for end in (device, peer):
            if end in self._failures:
                return self.unknown(device, peer, self._failures[end])
        route, doubt = self._gpus[device].route_to(self._gpus[peer])
        return self.unknown(device, peer, doubt, route.pcie_path) if doubt else route

    def refusal(self, device: int, peer: int) -> str | None:
        with suppress(KeyError, DriverError):
            return self._gpus[device].refusal(self._gpus[peer])
        return None
