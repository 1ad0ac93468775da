"""vLLM's and SGLang's peer-access helpers, under their own names and signatures.

`vllm` and `sglang` are for code that calls the helpers itself. `_vllm_plugin` and `_sglang_plugin`
put them into the running frameworks, for TORCH_PEER_PATCH.
"""

from torch_peer.compat import sglang, vllm

__all__ = ["sglang", "vllm"]
