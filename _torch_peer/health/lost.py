"""Finds GPUs that have stopped responding, whether or not the driver still lists them."""

from collections.abc import Iterator

from _torch_peer.evidence.advice import FOR_A_LOST_GPU
from _torch_peer.health.examine import Examination
from _torch_peer.health.findings import Finding


def findings(node: Examination) -> Iterator[Finding]:
    """Yields one finding for each lost card that is not listed, and one for all that are."""
    topology = node.machine.topology
    lost = {device.index for device in topology.devices if topology.is_lost(device.index)}
    latest = node.after or node.before
    off_the_bus = latest.off_the_bus if latest else {}

    for address, devices in off_the_bus.items():
        if devices:
            lost.update(devices)
            continue
        # Under a mask, the card may be someone else's.
        code = "masked_gpu_lost" if node.machine.masks else "gpu_lost"
        evidence = f"the card at {address} has fallen off the bus, and the driver does not list it"
        yield Finding(code, evidence, FOR_A_LOST_GPU)

    if lost:
        evidence = "the GPU has stopped responding, or fallen off the bus"
        yield Finding("gpu_lost", evidence, FOR_A_LOST_GPU, devices=tuple(lost))
