"""Judges a node whose driver lists no GPU, or does not start. It may have lost all its GPUs."""

from collections.abc import Iterator

from _torch_peer.describe.machine import Machine
from _torch_peer.drivers import sysfs, vendors
from _torch_peer.errors import ErrorKind, NoDevicesError, PeerError, kind_of
from _torch_peer.evidence.advice import FOR_A_LOST_GPU
from _torch_peer.health import masks
from _torch_peer.health.findings import Finding

_CODE_OF_ERROR = {ErrorKind.LOST: "gpu_lost", ErrorKind.BROKEN: "gpu_broken"}


def findings(error: PeerError, known_good: Machine | None) -> Iterator[Finding]:
    """Yields the faults that show even so. `error` is what opening the driver gave."""
    is_masked = any(masks.hiding(vendor) for vendor in vendors.ALL)
    lost_cards = _cards_off_the_bus()
    if lost_cards and not is_masked:
        evidence = f"{', '.join(lost_cards)} fell off the bus, and the driver offers no GPU"
        yield Finding("gpu_lost", evidence, FOR_A_LOST_GPU)
    elif code := _CODE_OF_ERROR.get(kind_of(error)):
        yield Finding(code, str(error), FOR_A_LOST_GPU)

    # A driver that fails in another way may only be starting.
    if known_good is None or not isinstance(error, NoDevicesError):
        return
    total = len(known_good.topology.devices)
    wanted = masks.least_visible(known_good.vendor, total)
    if wanted:
        device_type = known_good.topology.device_type
        evidence = f"there are no devices, and {wanted} {device_type} are expected: {error}"
        remedy = "read the kernel log, and see that the driver is loaded and its devices are open"
        yield Finding("unexpected_gpus", evidence, remedy)


def _cards_off_the_bus() -> list[str]:
    cards = []
    for vendor in vendors.ALL:
        cards += sysfs.bound_to(vendor.kernel_modules)
    return sorted(card for card in cards if sysfs.has_left_the_bus(card))
