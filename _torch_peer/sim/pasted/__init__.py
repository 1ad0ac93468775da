"""Reads the link tables that vendors' tools print, as people paste them."""

from _torch_peer.errors import MachineFileError
from _torch_peer.sim.pasted import amd, intel, nvidia
from _torch_peer.sim.pasted.grids import find_grids, refuse_lost_gpus, stray_row
from _torch_peer.sim.pasted.reading import Reading
from _torch_peer.sim.pasted.text import clean_lines

TOOLS = "nvidia-smi topo -m, rocm-smi --showtopo, amd-smi topology or xpu-smi topology -m"


def read(data: bytes) -> Reading | None:
    """None if there is no table in it."""
    lines = clean_lines(data)
    grids = find_grids(lines)
    readings = [found for vendor in (nvidia, amd, intel) if (found := vendor.read(grids, lines))]
    if len(readings) > 1:
        vendors = " and ".join(reading.vendor for reading in readings)
        raise MachineFileError(f"it has tables of {vendors} GPUs: keep those of one machine")
    refuse_lost_gpus(lines, grids)
    if row := stray_row(lines, grids):
        problem = row.error("has no header on a line above it")
        if not readings:
            raise problem
        readings[0].notes.append(f"{problem}, so it is left out")
    return readings[0] if readings else None
