"""What the library returns: `topology`, `verdicts` and `measurements`.

The classes take milliseconds to make, so each module is imported only by those who need it.
"""


def __getattr__(name: str) -> object:
    if name != "Pcie":  # which a Topology pickled by release 0.1.0 looks for here
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from _torch_peer.model.topology import Pcie

    return Pcie
