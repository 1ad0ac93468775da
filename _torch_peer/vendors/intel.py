"""Intel: Level Zero."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .. import _C, sysfs
from ..errors import DriverError
from ..vendor import DASHED_UUID, Changes, FastLink, Identity, Route, TransferSetUp, Vendor, Wiring

if TYPE_CHECKING:
    from ..model import Link

MASK, SELECTOR = "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"


def _label(link: "Link") -> tuple[str, str, str]:
    if link.count:
        return "XL", "XL", "a direct Xe Link"
    return "XL*", "XL*", "Xe Link, through another tile"


_FAST_LINKS = {"xelink": FastLink(_label, "look for Xe Link port errors in the kernel log")}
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
    kernel_modules = ("i915",)
    fast_links = _FAST_LINKS
    traits = _TRAITS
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

    def route_between_cards(self, device: int, peer: int) -> Route:
        try:
            ends = [self._handles.get(self.identities[end].key) for end in (device, peer)]
            if ends[0] is None or ends[1] is None:
                return self.unknown(device, peer, "a mask hides one of them from this process")
            models = _C.fabric_edges(self._vendor.name, ends[0], ends[1])
            doubtful = not models and self._may_have_ports(device) and self._may_have_ports(peer)
            doubtful = doubtful and not self._has_xelink(ends[0])
        except DriverError as error:  # the calls are experimental, and not every device is a vertex
            return self.unknown(device, peer, error)
        if "MDFI" in models:
            return Route("same_card")
        if any("XeLink" in model for model in models):
            # An edge through another tile has a joined name, such as MDFI-XeLink, and no count.
            return Route("xelink", models.count("XeLink") or None)
        if models:
            return self.unknown(device, peer, f"its edges are of the models {models}")
        if doubtful:
            why = "the cards may have Xe Link ports, and without libnl-genl-3 the driver lists none"
            return self.unknown(device, peer, why)
        return Route("pcie")

    def _may_have_ports(self, device: int) -> bool:
        address = self.identities[device].pci_address
        names = sysfs.entries(address) if address else []
        return names is None or any(name.startswith(("iaf.", "i915.iaf.")) for name in names)

    def _has_xelink(self, handle: int) -> bool:
        """One such edge shows that the driver can read them."""
        others = [other for other in self._handles.values() if other != handle]
        edges = (_C.fabric_edges(self._vendor.name, handle, other) for other in others)
        return any("XeLink" in model for models in edges for model in models)
