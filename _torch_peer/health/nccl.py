"""Values of NCCL's variables that do not do what their user meant."""

import os
import re
from collections.abc import Iterator

from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.health.findings import Finding
from _torch_peer.protect.limits import DISABLE, LEVEL, ONE, ZERO


def ignored_settings(vendor: Vendor) -> Iterator[Finding]:
    levels = vendor.transfers.collectives.levels
    if not levels:
        return
    level, disable = os.environ.get(LEVEL), os.environ.get(DISABLE, "")
    code, is_disabled = "nccl_setting_ignored", re.match(ONE, disable)
    if not is_disabled and disable.strip() and not re.fullmatch(ZERO, disable):
        evidence = f"NCCL ignores {DISABLE}={disable!r}, and keeps peer access on"
        yield Finding(code, evidence, f"set {DISABLE}=1, or unset it")
    if level and is_disabled:
        evidence = f"NCCL ignores {LEVEL}={level!r}, as {DISABLE} is 1"
        yield Finding(code, evidence, "unset one of them")
    elif level and level not in levels and not re.match("[0-9]", level):
        evidence = f"NCCL ignores {LEVEL}={level!r}, and uses its default"
        yield Finding(code, evidence, f"use one of {', '.join(levels)}")
