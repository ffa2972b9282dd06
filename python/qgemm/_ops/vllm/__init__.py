"""vLLM's schemas, adapted to qgemm's problems. Importing this registers them."""

from qgemm._ops.vllm import capabilities, fused, moe, quantizers, scaled_mm, sparse

__all__ = ["capabilities", "fused", "moe", "quantizers", "scaled_mm", "sparse"]
