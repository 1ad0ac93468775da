"""Judges a node on which the driver lists no GPU. It may never have had one, or have lost all."""

from collections.abc import Iterator

from _torch_peer.describe.machine_file import Machine
from _torch_peer.drivers import sysfs, vendors
from _torch_peer.evidence.advice import FOR_A_LOST_GPU
from _torch_peer.health import masks
from _torch_peer.health.findings import Finding


def findings(why_none: str, known_good: Machine | None) -> Iterator[Finding]:
    """Yields what shows that there should be GPUs. `why_none` is the driver's account."""
    is_masked = any(masks.hiding(vendor) for vendor in vendors.ALL)
    lost_cards = _cards_off_the_bus()
    if lost_cards and not is_masked:
        evidence = f"no GPU is left: {', '.join(lost_cards)} fell off the bus"
        yield Finding("gpu_lost", evidence, FOR_A_LOST_GPU)

    if known_good is None:
        return
    total = len(known_good.topology.devices)
    wanted = masks.least_visible(known_good.vendor, total)
    if wanted:
        device_type = known_good.topology.device_type
        evidence = f"there are no devices, and {wanted} {device_type} are expected: {why_none}"
        remedy = "read the kernel log, and see that the driver is loaded and its devices are open"
        yield Finding("unexpected_gpus", evidence, remedy)


def _cards_off_the_bus() -> list[str]:
    cards = []
    for vendor in vendors.ALL:
        for module in vendor.naming.kernel_modules:
            cards += sysfs.bound_to(module)
    return sorted(card for card in cards if sysfs.has_left_the_bus(card))
