"""Other projects' peer-access helpers, under their own names and signatures."""

from torch_peer.compat import sglang, vllm

__all__ = ["sglang", "vllm"]
