"""Loads the compiled parts, or says why they cannot be loaded."""

import importlib
import os

import _torch_peer

# isort: split
import torch

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 10):
    raise ImportError(
        f"torch_peer needs torch 2.10 or newer, and {torch.__version__} is installed."
    )

_OPERATORS = _torch_peer.built(os.path.dirname(__file__), "_ops")

# The operator's library finds the core among those that are already loaded.
importlib.import_module("_torch_peer._C")
torch.ops.load_library(_OPERATORS)
