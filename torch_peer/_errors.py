"""The exceptions."""

# As in csrc/error.h.
MISSING_LIBRARY = "MISSING_LIBRARY"
MISSING_SYMBOL = "MISSING_SYMBOL"


class PeerError(RuntimeError):
    """Every error of torch_peer, except a ``TypeError`` for an argument of the wrong type."""

    __module__ = "torch_peer"


class InvalidDeviceError(PeerError, ValueError, AssertionError):
    """An argument names no usable device.

    It has the bases that ``except`` clauses written for torch.cuda or torch.xpu catch.
    """

    __module__ = "torch_peer"


class NoDevicesError(InvalidDeviceError):
    """A device type has no devices here."""


class DriverError(PeerError):
    """A vendor call failed. ``name`` is the vendor's name for the error."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def check_timeout(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, (int, float)):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not 0 < timeout <= 1e6:
        raise PeerError(f"timeout must be above 0 and at most 1e6 seconds, not {timeout!r}")
    return float(timeout)
