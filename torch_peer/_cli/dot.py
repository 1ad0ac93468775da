"""The machine as a Graphviz drawing."""

import itertools
import math

from .._host import simulation
from .._topology.model import Link, Topology
from .._verify.model import FAULTY, Verification
from .labels import link_label, printable

_COLOURS = {"pcie": "#777777", "unknown": "#777777", "xelink": "#1565c0", "same_card": "#6a1b9a"}
_NVLINK, _FAULT = "#2e7d32", "#c62828"


def render(machine: Topology, verification: Verification | None) -> str:
    links = machine._peer_links()
    faults = {} if verification is None else {p: verification[p].status for p in verification}
    faults = {pair: status for pair, status in faults.items() if status in FAULTY}
    title = "Peer access" + (" (simulated)" if simulation() else "")
    lines = [
        f"graph [layout=neato, label={_quoted(title)}, fontname=Helvetica, outputorder=edgesfirst]",
        'node [shape=box, style="rounded,filled", fillcolor="#f5f5f5", fontname=Helvetica, '
        "fontsize=10]",
        "edge [fontname=Helvetica, fontsize=9]",
    ]
    count = len(machine.devices)
    for device in machine.devices:
        angle, radius = 2 * math.pi * (device.index + 0.5) / count, max(2.0, 0.38 * count)
        label = _quoted(f"{machine.device_type}:{device.index}", device.name)
        position = f"{-1.3 * radius * math.sin(angle):.2f},{0.8 * radius * math.cos(angle):.2f}!"
        lines.append(f'{device.index} [label={label}, pos="{position}"]')

    # One hub in place of a line for each pair, where that hides nothing.
    switched = {pair: link for pair, link in links.items() if link.kind == "nvswitch"}
    members = sorted({a for a, _ in switched})
    if members and sum(link.access for link in switched.values()) == math.perm(len(members), 2):
        lines.append('switch [label="NVSwitch", shape=ellipse, style=filled, pos="0,0!"]')
        for a in members:
            own = (link for (device, _), link in switched.items() if device == a)
            widest = max(own, key=lambda link: link.count or 0)
            lines.append(f"{a} -> switch [{_style(widest)}, dir=none]")
        links = {pair: link for pair, link in links.items() if pair not in switched}

    for a, b in itertools.combinations(range(count), 2):
        ways = [pair for pair in ((a, b), (b, a)) if pair in links and links[pair].access]
        if ways:
            direction = "none" if len(ways) == 2 else "forward"
            lines.append(
                f"{ways[0][0]} -> {ways[0][1]} [{_style(links[ways[0]])}, dir={direction}]"
            )
    for (a, b), status in faults.items():
        lines.append(f'{a} -> {b} [label={status}, color="{_FAULT}", fontcolor="{_FAULT}"]')
    return "digraph machine {\n" + "".join(f"  {line};\n" for line in lines) + "}"


def _style(link: Link) -> str:
    colour = _COLOURS.get(link.kind, _NVLINK)
    width = 1 if (link.count or 1) == 1 else 3
    return f'label="{link_label(link)}", color="{colour}", fontcolor="{colour}", penwidth={width}'


def _quoted(*lines: str | None) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'
