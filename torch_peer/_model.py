"""The classes of results. They are made on first use, as that is slow."""

import importlib

from _torch_peer.fork import unforkable

_MODULES = {
    "model": ("Device", "Fabric", "Link", "Topology"),
    "verdicts": ("Verdict", "Verification"),
    "measure.result": ("Measurements",),
}


def publish(name: str) -> object:
    """A class. It and its like get their public names, which pickles hold and will not move."""
    home = next(home for home, names in _MODULES.items() if name in names)
    with unforkable("an import"):
        module = importlib.import_module(f"_torch_peer.{home}")
    for each in _MODULES[home]:
        getattr(module, each).__module__ = "torch_peer"
    return getattr(module, name)
