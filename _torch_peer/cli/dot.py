"""The machine as a Graphviz drawing."""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from _torch_peer.cli.labels import link_label, printable
from _torch_peer.describe.machine_file import Machine
from _torch_peer.drivers.link_kinds import FAST_LINKS
from _torch_peer.model.topology import Link, Topology
from _torch_peer.support.arguments import Pair

_PALETTE = ("#1565c0", "#2e7d32", "#ef6c00", "#6a1b9a", "#00838f", "#5d4037", "#757575")
_FAULT_COLOUR = "#c62828"


class _Edge(NamedTuple):
    tail: int
    head: int | str
    label: str
    width: int = 1
    one_way: bool = False


def render(machine: Machine, faulty: Collection[Pair]) -> str:
    edges = list(_edges(machine.topology.links()))
    # Labels on the edges would pile up where they cross, so colours and a key name them.
    colours = dict(zip(sorted({edge.label for edge in edges}), itertools.cycle(_PALETTE)))
    if faulty:
        edges += [_Edge(*pair, "faulty", one_way=True) for pair in sorted(faulty)]
        colours["faulty"] = _FAULT_COLOUR
    key = "".join(
        f'  <font color="{colour}">&#8212; {name}</font>' for name, colour in colours.items()
    )
    title = f"Peer access{' (simulated)' if machine.is_simulated else ''}:{key or ' none'}"
    lines = [
        f"graph [layout=neato, outputorder=edgesfirst, fontname=Helvetica, label=<{title}>]",
        'node [shape=box, style="rounded,filled", fillcolor=white]',
        "node [fontname=Helvetica, fontsize=10]",
        *_nodes(machine.topology),
    ]
    hubs = {edge.head for edge in edges if isinstance(edge.head, str)}
    lines += [f'{hub} [shape=ellipse, pos="0,0!"]' for hub in sorted(hubs)]
    for tail, head, label, width, one_way in edges:
        style = (
            f'color="{colours[label]}", penwidth={width}, dir={"forward" if one_way else "none"}'
        )
        lines.append(f'{tail} -> {head} [tooltip="{label}", {style}]')
    return "digraph machine {\n" + "".join(f"  {line};\n" for line in lines) + "}"


def _nodes(machine: Topology) -> Iterator[str]:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    count = len(machine.devices)
    for device in machine.devices:
        angle, radius = 2 * math.pi * (device.index + 0.5) / count, max(2.0, 0.38 * count)
        position = f"{-1.2 * radius * math.sin(angle):.2f},{0.55 * radius * math.cos(angle):.2f}!"
        name = printable(device.name).translate(escapes)
        label = f"{machine.device_type}:{device.index}\\n{name}"
        yield f'{device.index} [label="{label}", pos="{position}"]'


def _edges(links: dict[tuple[int, int], Link]) -> Iterator[_Edge]:
    def edge(tail: int, head: int | str, link: Link, one_way: bool = False) -> _Edge:
        return _Edge(tail, head, link_label(link), 3 if (link.count or 1) > 1 else 1, one_way)

    usable = {pair: link for pair, link in links.items() if link.access}
    # One hub in place of a line for each pair, where that hides nothing.
    for kind, hub in ((kind, fast.hub) for kind, fast in FAST_LINKS.items() if fast.hub):
        switched = {pair: link for pair, link in usable.items() if link.kind == kind}
        members = sorted({device for pair in switched for device in pair})
        if len(switched) == math.perm(len(members), 2):
            for member in members:
                own = (link for (device, _), link in switched.items() if device == member)
                yield edge(member, hub, max(own, key=lambda link: link.count or 0))
            usable = {pair: link for pair, link in usable.items() if pair not in switched}
    for (a, b), link in usable.items():
        if a < b or (b, a) not in usable:
            yield edge(a, b, link, one_way=(b, a) not in usable)
