"""The classes of results. They are made on first use, as that is slow."""

import importlib

from _torch_peer.support.fork import unforkable

#: The modules of `_torch_peer.model`, with the public classes of each.
_CLASSES = {
    "topology": ("Device", "Fabric", "Link", "Pcie", "Topology"),
    "verdicts": ("Verdict", "Verification"),
    "measurements": ("Measurement", "Measurements"),
}


def publish(name: str) -> object:
    """A class. It and its like get their public names, which pickles hold and will not move."""
    home = next(home for home, names in _CLASSES.items() if name in names)
    with unforkable("an import"):
        module = importlib.import_module(f"_torch_peer.model.{home}")
    for each in _CLASSES[home]:
        getattr(module, each).__module__ = "torch_peer"
    return getattr(module, name)
