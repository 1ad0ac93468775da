"""Loads the compiled parts, or says why they cannot be loaded."""

import os
import sys

if sys.platform != "linux":
    raise ImportError(f"torch_peer supports only Linux, and this is {sys.platform}.")

import torch

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 10):
    raise ImportError(
        f"torch_peer needs torch 2.10 or newer, and {torch.__version__} is installed."
    )

_FOLDER = os.path.dirname(__file__)
_OPERATORS = os.path.join(_FOLDER, "_ops.abi3.so")

if not os.path.exists(_OPERATORS):
    raise ImportError(
        f"torch_peer's extension is not built in {_FOLDER}: run 'pip install .' in the checkout."
    )

torch.ops.load_library(_OPERATORS)
