"""The classes of results, under their public names. They are made on first use, as that is slow."""

from _torch_peer.model import Device, Fabric, Link, Topology, Verdict, Verification

__all__ = ["Device", "Fabric", "Link", "Topology", "Verdict", "Verification"]

# So that pickles hold the public names, which will not move.
for _name in __all__:
    globals()[_name].__module__ = "torch_peer"
