"""What `topology()` returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Kind = Literal["nvlink", "nvswitch", "xelink", "same_card", "pcie", "unknown"]


class Path(NamedTuple):
    """The physical side of a link."""

    kind: Kind = "unknown"
    links: int | None = None
    pcie_path: str | None = None


@dataclass(frozen=True)
class Fabric:
    """A multi-node NVLink domain. Clique ids repeat across clusters, so both fields count."""

    cluster_uuid: str
    clique_id: int


@dataclass(frozen=True)
class Device:
    index: int
    name: str | None
    #: As nvidia-smi or xpu-smi prints it.
    uuid: str | None
    pci_address: str | None
    fabric: Fabric | None = None


@dataclass(frozen=True)
class Link:
    """One direction of a pair. Whatever is not known is None."""

    access: bool
    atomics: bool | None
    #: The physical path, whether or not it gives access.
    kind: Kind
    #: Bonded links: the n of nvidia-smi's NVn.
    count: int | None
    pcie_path: str | None
    #: Why there is no access.
    reason: str | None
    # The driver's code behind `reason`. Machine files hold it, so that reasons can be reworded.
    _refusal: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Topology:
    """The devices of one type, and the directed links between them."""

    device_type: str
    devices: tuple[Device, ...]
    _rows: tuple[tuple[Link, ...], ...] = field(repr=False)

    def link(self, device: object, peer_device: object) -> Link:
        """The link over which code on ``device`` would reach memory on ``peer_device``."""
        from .._device import index_among  # imports torch, which helper processes must not

        indices = [known.index for known in self.devices]
        a, b = (index_among(given, self.device_type, indices) for given in (device, peer_device))
        return self._rows[indices.index(a)][indices.index(b)]

    def _peer_links(self) -> dict[tuple[int, int], Link]:
        return {
            (device.index, peer.index): link
            for device, row in zip(self.devices, self._rows, strict=True)
            for peer, link in zip(self.devices, row, strict=True)
            if device is not peer
        }


def all_fast(links: Iterable[tuple[bool, str]]) -> bool | None:
    """Whether all (access, kind) links give access without PCIe. None if that is unknown."""
    result: bool | None = True
    for access, kind in links:
        if not access or kind == "pcie":
            return False
        if kind == "unknown":
            result = None
    return result


def from_dict(plain: dict[str, Any]) -> Topology:
    """The inverse of `dataclasses.asdict`."""
    devices = tuple(
        Device(**{**device, "fabric": device["fabric"] and Fabric(**device["fabric"])})
        for device in plain["devices"]
    )
    rows = tuple(tuple(Link(**link) for link in row) for row in plain["_rows"])
    return Topology(plain["device_type"], devices, rows)
