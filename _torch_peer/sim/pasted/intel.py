"""xpu-smi topology -m."""

from collections.abc import Sequence

from _torch_peer.sim.pasted.grids import Grid, the_same
from _torch_peer.sim.pasted.places import PATH, add_places, infer_path
from _torch_peer.sim.pasted.reading import Reading
from _torch_peer.sim.pasted.text import Line


def read(grids: Sequence[Grid], lines: Sequence[Line]) -> Reading | None:
    ours = [
        grid
        for grid in grids
        if "/" in grid.labels[0] and ("Affinity" in grid.more_columns or grid.has(r"^S\b"))
    ]
    if not ours:
        return None
    tables = [grid.read(rf"XL\*|XL\d{{0,2}}|Unknown|MDF|{PATH}|S", "S") for grid in ours]
    the_same([(grid, cells.pairs) for grid, cells in zip(ours, tables, strict=True)])
    grid, cells = ours[0], tables[0]
    cards = [label.partition("/")[0] for label in grid.labels]
    devices = [{"pci_address": f"ffff:{cards.index(card):02x}:00.0"} for card in cards]
    reading = Reading("intel", devices, {})
    add_places(reading, grid, cells.tails, lines)
    for (a, b), cell in cells.pairs.items():
        if (cell == "MDF") != (cards[a] == cards[b]):
            problem = f"has {cell} under {grid.labels[b]}, and MDF is what joins one card's tiles"
            raise grid.rows[a].error(problem)
        if cell.startswith("XL"):
            # The number is of lanes. The driver shows them as one link.
            count, path = None if cell == "XL*" else 1, infer_path(reading, a, b)
            reading.links[a, b] = {"kind": "xelink", "count": count, "pcie_path": path}
        elif cell == "MDF":
            reading.links[a, b] = {"kind": "same_card"}
        elif cell == "Unknown":
            reading.links[a, b] = {"kind": "unknown"}
        else:
            reading.links[a, b] = {"kind": "pcie", "pcie_path": cell}
    reading.assume_access("Xe Link and within a card")
    return reading
