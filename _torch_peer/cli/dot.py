"""The machine as a Graphviz drawing: the devices on an ellipse, and any switch in its middle."""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from _torch_peer.cli.labels import link_label, printable
from _torch_peer.describe.machine import Machine
from _torch_peer.drivers.link_kinds import FAST_LINKS
from _torch_peer.model.topology import Link, Topology
from _torch_peer.support.arguments import Pair

_PALETTE = ("#1565c0", "#2e7d32", "#ef6c00", "#6a1b9a", "#00838f", "#5d4037", "#757575")
_FAULT_COLOUR = "#c62828"
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


class _Edge(NamedTuple):
    tail: int
    #: A device's index, or the name of a switch.
    head: int | str
    label: str
    width: int = 1
    one_way: bool = False


def render(machine: Machine, faulty: Collection[Pair]) -> str:
    """Returns the drawing's source, with a red arrow for each faulty pair."""
    edges = _edges(machine.topology)
    # Labels on the edges would pile up where they cross, so colours and a key name them.
    labels = sorted({edge.label for edge in edges})
    colours = dict(zip(labels, itertools.cycle(_PALETTE)))
    for device, peer in sorted(faulty):
        edges.append(_Edge(device, peer, "faulty", one_way=True))
        colours["faulty"] = _FAULT_COLOUR

    title = _title(machine, colours)
    lines = [
        f"graph [layout=neato, outputorder=edgesfirst, fontname=Helvetica, label=<{title}>]",
        'node [shape=box, style="rounded,filled", fillcolor=white]',
        "node [fontname=Helvetica, fontsize=10]",
        *_device_nodes(machine.topology),
    ]
    hubs = {edge.head for edge in edges if isinstance(edge.head, str)}
    for hub in sorted(hubs):
        lines.append(f'{hub} [shape=ellipse, pos="0,0!"]')
    for edge in edges:
        direction = "forward" if edge.one_way else "none"
        style = f'color="{colours[edge.label]}", penwidth={edge.width}, dir={direction}'
        lines.append(f'{edge.tail} -> {edge.head} [tooltip="{edge.label}", {style}]')
    body = "".join(f"  {line};\n" for line in lines)
    return "digraph machine {\n" + body + "}"


def _title(machine: Machine, colours: Mapping[str, str]) -> str:
    title = "Peer access (simulated):" if machine.is_simulated else "Peer access:"
    if not colours:
        return f"{title} none"
    for label, colour in colours.items():
        title += f'  <font color="{colour}">&#8212; {label}</font>'
    return title


def _device_nodes(topology: Topology) -> list[str]:
    count = len(topology.devices)
    radius = max(2.0, 0.38 * count)
    lines = []
    for device in topology.devices:
        angle = 2 * math.pi * (device.index + 0.5) / count
        across = -1.2 * radius * math.sin(angle)
        up = 0.55 * radius * math.cos(angle)
        name = printable(device.name).translate(_ESCAPES)
        label = f"{topology.device_type}:{device.index}\\n{name}"
        lines.append(f'{device.index} [label="{label}", pos="{across:.2f},{up:.2f}!"]')
    return lines


def _edges(topology: Topology) -> list[_Edge]:
    undrawn = {pair: link for pair, link in topology.links().items() if link.access}
    edges = []
    for kind, fast in FAST_LINKS.items():
        switched = {pair: link for pair, link in undrawn.items() if link.kind == kind}
        # One hub in place of a line for each pair, where that hides nothing.
        if fast.hub and _is_complete(switched):
            edges += _spokes(fast.hub, switched)
            for pair in switched:
                del undrawn[pair]
    for (device, peer), link in undrawn.items():
        one_way = (peer, device) not in undrawn
        if one_way or device < peer:
            edges.append(_edge(device, peer, link, one_way=one_way))
    return edges


def _is_complete(pairs: Collection[Pair]) -> bool:
    """Whether each device in these pairs is paired with every other one, both ways."""
    members = set(itertools.chain.from_iterable(pairs))
    return len(pairs) == math.perm(len(members), 2)


def _spokes(hub: str, switched: Mapping[Pair, Link]) -> list[_Edge]:
    """Returns an edge from each device to the hub, which shows the device's widest link."""
    spokes = []
    for member in sorted({device for device, _ in switched}):
        own = [link for (device, _), link in switched.items() if device == member]
        widest = max(own, key=lambda link: link.count or 0)
        spokes.append(_edge(member, hub, widest, one_way=False))
    return spokes


def _edge(tail: int, head: int | str, link: Link, *, one_way: bool) -> _Edge:
    is_bonded = (link.count or 1) > 1
    return _Edge(tail, head, link_label(link), width=3 if is_bonded else 1, one_way=one_way)
