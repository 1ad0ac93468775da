"""Measured rates beside nominal ones, for people."""

from _torch_peer.cli.labels import link_label
from _torch_peer.cli.layout import GREEN, RED, YELLOW, explained, grouped, matrix, table
from _torch_peer.cli.text import rates_title, span
from _torch_peer.describe.machine_file import Machine
from _torch_peer.model.measurements import Measurement, Measurements


def sections(machine: Machine, measured: Measurements | None) -> list[list[str]]:
    return [_each_pair(machine, measured), _each_kind(machine, measured)] if measured else []


def doubts(measured: Measurements | None) -> list[str]:
    found = measured.items() if measured else ()
    return explained("Not measured in full", ((m.reason, pair) for pair, m in found if m.reason))


def _each_pair(machine: Machine, measured: Measurements) -> list[str]:
    cells = {pair: _cell(found) for pair, found in measured.items()}
    lines = [rates_title("Measured GB/s, from the row's device to the column's", machine)]
    lines += matrix(len(machine.topology.devices), cells)
    if any(cell.endswith("*") for cell, _ in cells.values()):
        lines += ["", "  *    through the host"]
    return lines


def _cell(found: Measurement) -> tuple[str, int]:
    if found.bandwidth is None:
        return "?", RED
    figure = span([found.bandwidth])
    return (figure + "*", YELLOW) if found.staged else (figure, GREEN)


def _each_kind(machine: Machine, measured: Measurements) -> list[str]:
    links = machine.topology.links()
    kinds = grouped(
        ((found.staged, link_label(links[pair]), links[pair].bandwidth or 0), found)
        for pair, found in measured.items()
        if found.bandwidth
    )
    rows = [["Link", "Pairs", "Nominal", "Measured", "Share", "Through the host", "Latency (us)"]]
    for (staged, label, nominal), alike in sorted(kinds.items()):
        rates = [found.bandwidth or 0 for found in alike]
        shares = span([100 * rate / nominal for rate in rates], 2) + "%" if nominal else ""
        through_host = span([found.host_bandwidth for found in alike])
        latencies = span([found.latency for found in alike], 2)
        figures = [span([nominal], 4), span(rates), shares, through_host, latencies]
        rows.append([label + ", staged" * staged, str(len(alike)), *figures])
    return table(rows)
