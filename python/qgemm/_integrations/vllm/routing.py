"""The router's GEMM and its top-k in one launch, for the few tokens of decoding."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.router import base_router

from qgemm._backends import native
from qgemm._ops import fused_router


def is_plain(runner: Any) -> bool:
    """Whether the layer is only a 16-bit gate, a top-k of its scores, and the experts."""
    gate, router = runner.gate, runner.router
    return (
        type(gate).__name__ in ("ReplicatedLinear", "GateLinear")
        and type(gate.quant_method).__name__ == "UnquantizedLinearMethod"
        and gate.weight.dtype == runner.moe_config.in_dtype
        and gate.bias is None
        and type(router).__name__ == "FusedTopKRouter"
        and len(gate.weight) <= native.limit("router_experts")
        and router.top_k <= native.limit("router_choices")
        and runner.shared_experts is None
        and runner.shared_expert_gate is None
        and not envs.VLLM_BATCH_INVARIANT  # under which no token count may change the kernel
    )


def route(runner: Any, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """The weights and ids of a plain layer's choices, or None to leave this batch to vLLM."""
    router = runner.router
    is_recorded = router.capture_fn is not None or router._routing_replay_out is not None
    if is_recorded or len(x) > native.limit("router_tokens"):
        return None
    options = {"scoring": router.scoring_func, "renormalize": router.renormalize}
    weights, ids = fused_router(x, runner.gate.weight, router.top_k, **options)
    # The rows that pad a batch to a CUDA graph's size should have no expert read for them.
    padding_mask = getattr(base_router, "get_moe_padding_mask", None)
    if len(x) > 1 and padding_mask and (is_padding := padding_mask(len(x))) is not None:
        ids.masked_fill_(is_padding[:, None], -1)
    return weights, ids
