"""What a vendor's file fills in. Only `name` and `device_type` are required."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from . import _C, log
from .errors import DriverError

if TYPE_CHECKING:  # helpers need none of these, and they are slow to make
    from .model import Device, Fabric, Link, Topology

Fact = TypeVar("Fact")
#: Variables to set or, by None, to remove.
Changes = dict[str, str | None]

#: The trait of a GPU that has stopped responding.
LOST = "lost"
DASHED_UUID = r"(?i:[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})"


def dashed(uuid: bytes) -> str:
    digits = uuid.hex()
    return "-".join((digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]))


def normal_pci_address(text: str) -> str:
    """As sysfs spells it. Vendors' libraries pad the domain differently."""
    domain, _, rest = text.partition(":")
    return f"{int(domain, 16):04x}:{rest.lower()}"


def if_offered(read: Callable[[], Fact]) -> Fact | None:
    """None where the driver does not have the call. Any other failure is raised."""
    try:
        return read()
    except DriverError as error:
        if error.is_not_offered:
            return None
        raise


class Identity(NamedTuple):
    #: What tells this GPU from all others of the host, in any process and under any mask.
    key: str | None = None
    name: str | None = None
    uuid: str | None = None
    pci_address: str | None = None


class Route(NamedTuple):
    """The physical side of a link. It is the same both ways."""

    kind: str = "unknown"
    links: int | None = None
    pcie_path: str | None = None
    #: Nominal, in GB/s one way.
    bandwidth: float | None = None


class ErrorCount(NamedTuple):
    value: int
    #: By how much it may rise during a measurement on a healthy link.
    tolerance: int = 0


class Wiring:
    """How some devices are wired. This base knows only their identities, and nothing fails."""

    def __init__(self, identities: Mapping[int, Identity]) -> None:
        self.identities = identities

    def printed_uuid(self, device: int) -> str | None:
        return self.identities[device].uuid

    def fabric(self, device: int) -> Fabric | None:
        return None

    def failure(self, device: int) -> DriverError | None:
        """What kept the device's fabric from being read, if anything did."""
        return None

    def traits(self, device: int) -> tuple[str, ...]:
        """Keys of `Vendor.traits`, or `LOST`."""
        return ()

    def route(self, device: int, peer: int) -> Route:
        address = self.identities[device].pci_address
        shared = address is not None and address == self.identities[peer].pci_address
        return Route("same_card") if shared else self.route_between_cards(device, peer)

    def route_between_cards(self, device: int, peer: int) -> Route:
        return self.unknown(device, peer, "this back end does not describe links")

    def refusal(self, device: int, peer: int) -> str | None:
        """A key of `Vendor.refusals`, if the driver says why it gives no access."""
        return None

    def switch_links(self, device: int) -> int | None:
        """How many of its live links lead to a switch. A pair's count is only the lesser of two."""
        return None

    def error_counts(self, device: int) -> dict[str, ErrorCount]:
        """Those of the vendor's own counters that can be read, by what they count."""
        return {}

    def unknown(self, device: int, peer: int, why: object, pcie_path: str | None = None) -> Route:
        log.debug("The link between devices %d and %d is unknown: %s", device, peer, why)
        return Route("unknown", None, pcie_path)


class FastLink(NamedTuple):
    """A vendor's own kind of link."""

    #: Its cell in the link matrix, and the legend's label and meaning for that cell.
    label: Callable[[Link], tuple[str, str, str]]
    #: What to try when transfers over it fail.
    advice: str
    #: The name of the switch that it passes through, if it does.
    hub: str | None = None
    #: The GB/s to judge a measurement by, from the nominal rate and the bonded links.
    reference_rate: Callable[[float, int], float] = lambda nominal, count: nominal


class TraitFinding(NamedTuple):
    """What a health check makes of a trait. The trait's note is the evidence."""

    code: str
    remedy: str


class FabricTerms(NamedTuple):
    """A vendor's words for a fabric that spans hosts."""

    name: str
    link_kind: str
    #: The trait of a GPU that has joined, and on which handles do not work.
    no_handles: str
    #: What to try when members of one fabric cannot import each other's handles.
    split_advice: str


class TransferSetUp(NamedTuple):
    #: The name of the check that maps the owner's memory, and what it does.
    map_check: str = "map"
    map_action: str = "mapping the owner's memory"
    engines: tuple[str, ...] = ("copy",)
    #: Whether memory is shared within one process, and not between two.
    in_one_process: bool = False
    #: Whether the driver answers the plain query by trying a transfer.
    query_crosses_link: bool = False
    #: Whether a failure to map the owner's memory says anything about the link.
    mapping_tries_link: bool = True
    #: Whether the driver copies through the host between GPUs that are not enabled as peers.
    driver_stages_copies: bool = False


class Collectives(NamedTuple):
    """The vendor's library for collectives: a build of NCCL, or one that has a single switch."""

    name: str = ""
    #: The words that it takes for NCCL_P2P_LEVEL. The second means the vendor's fast links.
    levels: tuple[str, ...] = ()
    #: If it has no levels, the variable that turns peer access off when it is 0.
    peer_switch: str = ""


class Vendor:
    #: As given to `Registration` in C++.
    name: str
    #: Torch's name for its devices.
    device_type: str
    #: The entry of torch.version that is set in a build for this vendor.
    torch_build: str | None = None
    #: The variables that decide which devices a process sees.
    masks: tuple[str, ...] = ()
    #: Cached verdicts end when one of these changes.
    kernel_modules: tuple[str, ...] = ()
    #: These change how a transfer is made, so a pass under other values does not count.
    transfer_variables: tuple[str, ...] = ()
    fast_links: Mapping[str, FastLink] = {}
    #: Codes for "no access", and what they mean.
    refusals: Mapping[str, str] = {}
    #: Traits that its devices may have in a machine file, with what a report says of each.
    traits: Mapping[str, str | None] = {}
    trait_findings: Mapping[str, TraitFinding] = {}
    #: Whether its library gives PCIe paths. Otherwise they come from sysfs.
    reports_pcie_paths = False
    #: The PCI vendor ids of a switch that its cards carry between the slot and the GPU.
    own_bridge_makers: tuple[int, ...] = ()
    #: How many peers a GPU may have at a time, without a switch of the vendor's own.
    peer_limit: int | None = None
    collectives = Collectives()
    #: Whether its driver may give no PCI address for a device.
    may_lack_pci_address = False
    #: How a machine file may spell a UUID.
    uuid_pattern = DASHED_UUID
    #: Whether enabling a pair changes anything that disabling it does not put back.
    enabling_leaves_traces = False
    fabric: FabricTerms | None = None
    transfer = TransferSetUp()

    # Listing devices.

    def serves(self, torch_version: Mapping[str, object]) -> bool:
        """Whether a torch of this `torch.version` could mean this vendor by the device type."""
        return True

    def torch_order(self, handles: Sequence[int]) -> Sequence[int]:
        """Which of the driver's devices torch would list, in its order."""
        return handles

    def selection_by_torch(self) -> str | None:
        """Why only torch's own runtime can tell which devices it lists, if that is so."""
        return None

    def mask_for(self, handles: Sequence[int], devices: Sequence[Device]) -> tuple[str, str]:
        """A variable and the value that would leave only these of the GPUs that it sees now."""
        raise DriverError(f"{self.name} has no variable that hides devices")

    # Identity.

    def uuid_text(self, uuid: bytes) -> str | None:
        return dashed(uuid)

    def uuid_bytes(self, text: str | None) -> bytes:
        return bytes.fromhex((text or "")[-36:].replace("-", ""))

    def uuid(self, handle: int) -> str | None:
        return if_offered(lambda: self.uuid_text(_C.uuid(self.name, handle)))

    def key(self, handle: int) -> str | None:
        return self.uuid(handle)

    def printed_name(self, key: str) -> str:
        """How the vendor's tools and masks name a GPU, as far as its key tells."""
        return key

    def card_address(self, pci_address: str) -> str:
        """Where sysfs has the card of a device."""
        return pci_address

    def driver_version(self, identity: str) -> str:
        """For people, from the text of the extension's `driver_identity`."""
        return identity

    # Links.

    def has_atomics(self, handle: int, peer: int) -> bool:
        return _C.has_atomics(self.name, handle, peer)

    @contextmanager
    def wiring(self, identities: Mapping[int, Identity]) -> Iterator[Wiring]:
        yield Wiring(identities)

    # The ids that frameworks take from a mask. These calls do not start the driver.

    def has_physical_gpus(self) -> bool:
        return False

    def physical_keys(self, physical_ids: Sequence[int]) -> list[str]:
        raise DriverError(f"{self.name} has no physical ids")

    def all_on_fast_links(self, physical_ids: Sequence[int]) -> bool:
        raise DriverError(f"{self.name} has no physical ids")

    # Helper processes.

    def helper_variables(self) -> Changes:
        """What every helper needs in order to bind the same library as this process."""
        return {}

    def unmask(self) -> Changes:
        """Lets a process see all the GPUs that it may open."""
        return dict.fromkeys(self.masks)

    def expose(
        self, own: str, printed_names: Sequence[str], visible_under: Changes | None
    ) -> Changes:
        """Lets the helper of GPU `own` work with these GPUs, itself among them.

        `visible_under` has the masks under which this process sees them all, if it does.
        """
        return self.unmask() if visible_under is None else visible_under

    def expose_for_timing(self, printed_names: Sequence[str], visible_under: Changes) -> Changes:
        """Lets one helper time copies between all these GPUs."""
        return self.expose(printed_names[0], printed_names, visible_under)

    def isolation(self, printed_name: str) -> str | None:
        """Why this device cannot share memory with another process's, if it cannot."""
        return None

    def check_safe_to_test(self, handle: int) -> None:
        """Raises PeerError if a test that goes wrong here could harm other jobs."""

    def advice_for(self, error_name: str, pci_addresses: Sequence[str]) -> str | None:
        """What to try about one particular error."""
        return None

    # Machine files.

    def default_uuid(self, made_up: bytes) -> str | None:
        """For a simulated device that has none, if the vendor's devices all do."""
        return dashed(made_up)

    def key_field(self, device: Device) -> tuple[str, object]:
        """The name and value of the field that no two devices may share."""
        return "uuid", self.uuid_bytes(device.uuid)

    def check_machine(self, machine: Topology) -> None:
        """Raises MachineFileError for a machine that this vendor's driver could not report."""
