"""The variables that keep a collective library, such as NCCL, off faulty pairs.

No library has a setting for one pair. NCCL and RCCL have a level: they use peer access over every
path that is no farther than it. So the narrowest setting is the highest level below every fault.
"""

import os
import pwd
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.drivers.link_kinds import FAST_LINKS
from _torch_peer.model.topology import Topology
from _torch_peer.support import settings
from _torch_peer.support.arguments import Pair

LEVEL, DISABLE = "NCCL_P2P_LEVEL", "NCCL_P2P_DISABLE"
SWITCH_REDUCTIONS, WINDOWS = "NCCL_NVLS_ENABLE", "NCCL_WIN_ENABLE"
#: What strtol reads as 1, and as 0.
ONE = r"\s*\+?(0*1(?![0-9])|0+1[89]|0[xX]0*1(?![0-9a-fA-F]))"
ZERO = r"\s*0+\s*"

#: What a level means when it is given as a number. Higher numbers mean the last.
_NUMBERED_LEVELS = ("LOC", "PIX", "PXB", "PHB", "SYS")


class Limits(NamedTuple):
    #: A position in `Collectives.levels`. 0 allows no peer access, and None leaves it open.
    level: int | None = None
    #: Neither of these takes any notice of the level.
    no_switch_reductions: bool = False
    no_windows: bool = False


NO_LIMITS = Limits()
#: For faulty pairs whose links could not be described.
STRICTEST = Limits(0, True, True)


def strictest_of(several: Iterable[Limits]) -> Limits:
    several = list(several)
    return Limits(
        min((limits.level for limits in several if limits.level is not None), default=None),
        any(limits.no_switch_reductions for limits in several),
        any(limits.no_windows for limits in several),
    )


def against(
    vendor: Vendor, topology: Topology, faulty: Collection[Pair], good: Collection[Pair]
) -> Limits:
    """What keeps the library off the faulty pairs, and on as many good ones as a level can."""
    if not faulty:
        return NO_LIMITS
    if not vendor.transfers.collectives.levels:
        return STRICTEST
    lowest_faulty = min(_level_of(vendor, topology, pair) for pair in faulty)
    good_levels = (_level_of(vendor, topology, pair) for pair in good)
    level = max((level for level in good_levels if level < lowest_faulty), default=0)
    kinds = {topology.link(a, b).kind for a, b in faulty}
    switched = {kind for kind, link in vendor.links.fast_links.items() if link.hub}
    may_be_switched = bool(switched) and not kinds.isdisjoint({"unknown", *switched})
    return Limits(level, may_be_switched, no_windows=True)


def _level_of(vendor: Vendor, topology: Topology, pair: Pair) -> int:
    """The lowest at which NCCL might use a link."""
    link = topology.link(*pair)
    if link.kind != "pcie":
        return int(link.kind in FAST_LINKS)
    # To NCCL, all that lies within one NUMA node of sysfs is at most PHB.
    is_one_node = len({topology.devices[end].numa_node for end in pair}) == 1
    is_phb = link.pcie_path == "NODE" or (link.pcie_path == "SYS" and is_one_node)
    return vendor.transfers.collectives.levels.index("PHB" if is_phb else link.pcie_path or "PIX")


def variables(vendor: Vendor, limits: Limits) -> dict[str, str]:
    library = vendor.transfers.collectives
    if not library.levels:  # it has one switch, for everything
        return {library.peer_switch: "0"} if library.peer_switch and limits != NO_LIMITS else {}
    found = {}
    if limits.level == 0:
        found[DISABLE] = "1"
    elif limits.level:
        found[LEVEL] = library.levels[limits.level]
    if limits.no_switch_reductions:
        found[SWITCH_REDUCTIONS] = "0"
    if limits.no_windows:
        found[WINDOWS] = "0"
    return found


def as_text(values: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def changes_for(vendor: Vendor, limits: Limits) -> dict[str, str]:
    """The variables that this process still lacks. A stricter setting of the user's stays."""
    present = in_force(vendor)
    already = variables(vendor, present)
    wanted = variables(vendor, strictest_of([present, limits]))
    return {name: value for name, value in wanted.items() if already.get(name) != value}


def put_in_environment(changes: dict[str, str]) -> None:
    if changes:
        os.environ.update({**changes, settings.SET_LIMITS: "1"})


def were_set_by_us() -> bool:
    """In this process, or in one that started it."""
    return settings.SET_LIMITS in os.environ


def in_force(vendor: Vendor) -> Limits:
    """What the library would read if it started now."""
    library = vendor.transfers.collectives
    if not library.levels:
        is_off = re.fullmatch(ZERO, os.environ.get(library.peer_switch, ""))
        return STRICTEST if is_off else NO_LIMITS
    values = {**_configured(library.name), **os.environ}
    text = values.get(LEVEL, "")
    if number := re.match("[0-9]{1,9}", text):
        text = _NUMBERED_LEVELS[min(int(number[0]), len(_NUMBERED_LEVELS) - 1)]
    level = library.levels.index(text) if text in library.levels else None
    return Limits(
        0 if re.match(ONE, values.get(DISABLE, "")) else level,
        bool(re.fullmatch(ZERO, values.get(SWITCH_REDUCTIONS, ""))),
        bool(re.fullmatch(ZERO, values.get(WINDOWS, ""))),
    )


def _configured(library_name: str) -> dict[str, str]:
    """Its configuration files, which a variable of ours would override. The first value counts."""
    name = f"{library_name.lower()}.conf"
    own_file = os.environ.get("NCCL_CONF_FILE", "")
    with suppress(KeyError):  # a user whom the container does not list
        own_file = own_file or f"{pwd.getpwuid(os.getuid()).pw_dir}/.{name}"
    values: dict[str, str] = {}
    for path in (own_file, f"/etc/{name}"):
        with suppress(OSError), open(path, errors="replace", newline="\n") as file:
            for line in file:
                variable, has_value, value = line.removesuffix("\n").partition("=")
                if has_value:
                    values.setdefault(variable, value)
    return values
