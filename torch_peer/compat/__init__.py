"""Other projects' peer-access helpers, under their own names and signatures."""

from . import sglang, vllm

__all__ = ["sglang", "vllm"]
