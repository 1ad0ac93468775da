"""The one model of a machine: its devices and their links."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from .arguments import Pair, index_among

#: The kinds of link that any vendor may have. Each vendor adds its fast ones.
COMMON_KINDS = ("same_card", "pcie", "unknown")
#: Nearest first.
PCIE_PATHS = ("PIX", "PXB", "PHB", "NODE", "SYS")
#: It goes with every rate that comes from the simulator.
ECHO = "simulated rates only echo the machine file"


@dataclass(frozen=True)
class Fabric:
    """A multi-node NVLink domain. Clique ids repeat across clusters, so both fields count."""

    cluster_uuid: str
    clique_id: int


@dataclass(frozen=True)
class Pcie:
    """A card's link to its slot. The maxima are those of card and slot together."""

    #: An idle card lowers it, so it plays no part in comparisons.
    generation: int | None = field(compare=False)
    width: int | None
    max_generation: int | None
    max_width: int | None


@dataclass(frozen=True)
class Device:
    """One visible device. Whatever is not known is None."""

    index: int
    name: str | None
    #: As the vendor's own tool prints it.
    uuid: str | None
    pci_address: str | None
    fabric: Fabric | None = None
    #: The nearest node of the host, and its CPUs.
    numa_node: int | None = None
    cpus: tuple[int, ...] | None = field(default=None, repr=False)
    pcie: Pcie | None = None
    #: RDMA NICs as (name, PCIe path), nearest first.
    nics: tuple[tuple[str, str], ...] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Link:
    """One direction of a pair. Whatever is not known is None."""

    #: Whether the pair may be used: the driver claims it, and it is not known to be faulty.
    access: bool
    atomics: bool | None
    #: The physical path, whether or not it gives access.
    kind: str
    #: Bonded links: the n of nvidia-smi's NVn.
    count: int | None
    pcie_path: str | None
    #: Why there is no access.
    reason: str | None
    #: Nominal, in GB/s one way. None without access.
    bandwidth: float | None = None
    # The driver's code behind `reason`. Machine files hold it, so that reasons can be reworded.
    _refusal: str | None = field(default=None, repr=False)
    _is_vetoed: bool = field(default=False, repr=False)

    @property
    def claimed(self) -> bool:
        """The driver's own answer, whatever a test has found."""
        return self.access or self._is_vetoed

    def _vetoed(self, reason: str) -> "Link":
        """A link that has no access anyway keeps its own reason."""
        if not self.access:
            return self
        return replace(
            self, access=False, atomics=False, reason=reason, bandwidth=None, _is_vetoed=True
        )


@dataclass(frozen=True, repr=False)
class Topology:
    """The devices of one type, and the directed links between them."""

    device_type: str
    devices: tuple[Device, ...]
    _rows: tuple[tuple[Link, ...], ...]
    # For each device, what is unusual about it, in the words of machine files.
    _traits: tuple[tuple[str, ...], ...] = ()

    def link(self, device: object, peer_device: object) -> Link:
        """The link over which code on ``device`` would reach memory on ``peer_device``."""
        indices = [known.index for known in self.devices]
        a, b = (index_among(given, self.device_type, indices) for given in (device, peer_device))
        return self._rows[indices.index(a)][indices.index(b)]

    def _peer_links(self) -> dict[Pair, Link]:
        return {
            (device.index, peer.index): link
            for device, row in zip(self.devices, self._rows, strict=True)
            for peer, link in zip(self.devices, row, strict=True)
            if device is not peer
        }

    def __repr__(self) -> str:
        indices = [device.index for device in self.devices]
        cells = {pair: _short_name(link) for pair, link in self._peer_links().items()}
        rows = [["", *map(str, indices)]]
        rows += [[str(a), *(cells.get((a, b), "X") for b in indices)] for a in indices]
        width = 2 + max(len(cell) for row in rows for cell in row)
        lines = [f"<Topology of {len(indices)} {self.device_type} devices"]
        lines += [f"  {device!r}" for device in self.devices]
        lines += ["  Links from row to column, with ! where there is no access:"]
        lines += [f"{row[0]:>4}" + "".join(c.rjust(width) for c in row[1:]) for row in rows]
        return "\n".join(lines) + ">"


def _short_name(link: Link) -> str:
    name = (link.kind == "pcie" and link.pcie_path) or link.kind
    return "!" * (not link.access) + name + (f"*{link.count}" if link.count else "")


def all_fast(links: Iterable[tuple[bool, str]]) -> bool | None:
    """Whether all (access, kind) links give access without PCIe. None if that is unknown."""
    result: bool | None = True
    for access, kind in links:
        if not access or kind == "pcie":
            return False
        if kind == "unknown":
            result = None
    return result


def islands(members: Iterable[int], reaches: Callable[[int, int], bool]) -> list[list[int]]:
    """The members, split greedily and in order into groups that all reach each other."""
    groups: list[list[int]] = []
    for member in members:
        for group in groups:
            if all(reaches(member, other) and reaches(other, member) for other in group):
                group.append(member)
                break
        else:
            groups.append([member])
    return groups
