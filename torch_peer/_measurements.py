"""As `_model`, for a class that only measuring should pay for."""

from _torch_peer.measure.result import Measurements

__all__ = ["Measurements"]

Measurements.__module__ = "torch_peer"
