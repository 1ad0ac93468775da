"""Intel: Level Zero."""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .. import _C, sysfs
from ..errors import DriverError
from ..vendor import (
    DASHED_UUID,
    LOST,
    Changes,
    Collectives,
    ErrorCount,
    FastLink,
    Identity,
    Route,
    TransferSetUp,
    Vendor,
    Wiring,
)

if TYPE_CHECKING:
    from ..model import Device, Link

MASK, SELECTOR = "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"


def _label(link: "Link") -> tuple[str, str, str]:
    if link.count:
        return "XL", "XL", "a direct Xe Link"
    return "XL*", "XL*", "Xe Link, through another tile"


# Intel's own diagnostic expects 19 GB/s of a card with two tiles, whatever its ports signal at.
_FAST_LINKS = {
    "xelink": FastLink(
        _label,
        "look for Xe Link port errors in the kernel log",
        reference_rate=lambda nominal, count: min(nominal, 19),
    )
}
_PORT_DRIVERS = ("iaf.", "i915.iaf.")
_TRAITS = {"integrated": None}


def listed_by_torch(gpus: Sequence[tuple[int, bool]]) -> list[int]:
    """Which of these (platform, is integrated) GPUs torch lists.

    It takes the discrete ones of the first platform that has any, and integrated ones otherwise.
    """
    chosen = min(gpus, key=lambda gpu: gpu[::-1])
    return [handle for handle, gpu in enumerate(gpus) if gpu == chosen]


class Intel(Vendor):
    name = "intel"
    device_type = "xpu"
    torch_build = "xpu"
    masks = (MASK, "ZE_FLAT_DEVICE_HIERARCHY", SELECTOR)
    kernel_modules = ("i915", "xe")
    fast_links = _FAST_LINKS
    traits = _TRAITS
    collectives = Collectives("oneCCL", peer_switch="CCL_TOPO_P2P_ACCESS")
    may_lack_pci_address = True
    own_bridge_makers = (0x8086,)
    uuid_pattern = f"([A-Z]{{3}}-)?{DASHED_UUID}"  # version 1 of the format allowed it
    transfer = TransferSetUp(
        "make_resident",
        "making the owner's memory resident on the accessing GPU",
        ("copy", "kernel"),
        in_one_process=True,  # Level Zero shares memory within a context
        query_crosses_link=True,
    )

    def torch_order(self, handles: Sequence[int]) -> Sequence[int]:
        return listed_by_torch(
            [(_C.platform(self.name, h), _C.is_integrated(self.name, h)) for h in handles]
        )

    def selection_by_torch(self) -> str | None:
        selector = os.environ.get(SELECTOR, "").lower()
        if selector in ("", "*:*", "*:gpu", "level_zero:*", "level_zero:gpu"):
            return None
        return f"{SELECTOR}={selector!r}, which only torch reads: use {MASK} instead"

    def mask_for(self, handles: Sequence[int], devices: Sequence["Device"]) -> tuple[str, str]:
        if why := self.selection_by_torch():
            raise DriverError(f"no mask can be given under {why}")
        # A mask selects and never reorders. Entries such as 0.0 and 0.1 make one device together.
        by_root: dict[int, list[str]] = {}
        for entry in re.findall(r"[0-9]+(?:\.[0-9]+)*", os.environ.get(MASK, "")):
            if "." not in entry or os.environ.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE":
                by_root.setdefault(int(entry.partition(".")[0]), []).append(entry)
        entries = [",".join(by_root[root]) for root in sorted(by_root)]
        return MASK, ",".join(entries[handle] if entries else str(handle) for handle in handles)

    def driver_version(self, identity: str) -> str:
        codes = [int(word) for word in identity.split() if word.isdecimal()]
        return "Level Zero " + " and ".join(
            f"{c >> 24}.{c >> 16 & 255}.{c & 0xFFFF}" for c in codes
        )

    # xpu-smi prints the bytes last to first.
    def uuid_text(self, uuid: bytes) -> str | None:
        return super().uuid_text(uuid[::-1])

    def uuid_bytes(self, text: str | None) -> bytes:
        return super().uuid_bytes(text)[::-1]

    @contextmanager
    def wiring(self, identities: Mapping[int, Identity]) -> Iterator[Wiring]:
        yield _FabricWiring(self, identities)

    def unmask(self) -> Changes:
        # The hierarchy stays: it decides what a device is, and so its UUID.
        return {MASK: None}


class _FabricWiring(Wiring):
    def __init__(self, vendor: Intel, identities: Mapping[int, Identity]) -> None:
        super().__init__(identities)
        self._vendor = vendor

    @functools.cached_property
    def _handles(self) -> dict[str | None, int]:
        return {self._vendor.key(h): h for h in range(_C.device_count(self._vendor.name))}

    def traits(self, device: int) -> tuple[str, ...]:
        address = self.identities[device].pci_address
        return (LOST,) if address and sysfs.has_left_the_bus(address) else ()

    def route_between_cards(self, device: int, peer: int) -> Route:
        try:
            ends = [self._handles.get(self.identities[end].key) for end in (device, peer)]
            if ends[0] is None or ends[1] is None:
                return self.unknown(device, peer, "a mask hides one of them from this process")
            edges = _C.fabric_edges(self._vendor.name, ends[0], ends[1])
            models = [model for model, _ in edges]
            doubtful = not models and self._may_have_ports(device) and self._may_have_ports(peer)
            doubtful = doubtful and not self._has_xelink(ends[0])
        except DriverError as error:  # the calls are experimental, and not every device is a vertex
            return self.unknown(device, peer, error)
        if "MDFI" in models:
            return Route("same_card")
        if any("XeLink" in model for model in models):
            # An edge through another tile has a joined name, such as MDFI-XeLink, and no count.
            bandwidth = float(sum(rate for _, rate in edges))
            return Route("xelink", models.count("XeLink") or None, None, bandwidth or None)
        if models:
            return self.unknown(device, peer, f"its edges are of the models {models}")
        if doubtful:
            why = "the cards may have Xe Link ports, and without libnl-genl-3 the driver lists none"
            return self.unknown(device, peer, why)
        return Route("pcie")

    def error_counts(self, device: int) -> dict[str, ErrorCount]:
        address, ports = self.identities[device].pci_address or "", [""]
        for prefixes in _PORT_DRIVERS, "sd.", "port.":
            below = ((port, name) for port in ports for name in sysfs.entries(address, port) or ())
            ports = [f"{port}{name}/" for port, name in below if name.startswith(prefixes)]
        return {
            f"Xe Link {kind}": ErrorCount(
                sum(sysfs.number(address, f"{p}link_{kind}") or 0 for p in ports)
            )
            for kind in ("failures", "degrades")
            if ports
        }

    def _may_have_ports(self, device: int) -> bool:
        address = self.identities[device].pci_address
        names = sysfs.entries(address) if address else []
        return names is None or any(name.startswith(_PORT_DRIVERS) for name in names)

    def _has_xelink(self, handle: int) -> bool:
        """One such edge shows that the driver can read them."""
        others = [other for other in self._handles.values() if other != handle]
        edges = (_C.fabric_edges(self._vendor.name, handle, other) for other in others)
        return any("XeLink" in model for found in edges for model, _ in found)
