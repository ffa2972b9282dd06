"""MoE layers. vLLM's method still makes and loads the weights, and its runner communicates."""

import functools
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts

from qgemm._backends import native
from qgemm._integrations.vllm import engine, expert_weights, routing

_GATES = ("silu", "gelu", "gelu_tanh")  # which have the same names in vLLM


class QgemmMoERunner(MoERunner):
    """vLLM builds this in place of its own runner. It differs only for experts that it takes."""

    fuses_router = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        layer = self.routed_experts
        method = layer.quant_method
        if (kind := type(method).__name__).startswith("Unquantized"):
            return
        if kind not in expert_weights.BY_METHOD:
            engine.verdict("experts", f"it does not know {kind}")
            return
        weights = expert_weights.BY_METHOD[kind](method)
        layers = f"{weights.name} experts"
        if engine.verdict(layers, _obstacle(layer) or weights.obstacle(layer))[0]:
            layer.quant_method = _extended(method.__class__)(method, weights)
            engine.enlist(layers)
            self.fuses_router = routing.is_plain(self)

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """vLLM's LoRA knows an MoE layer by this class, so a model's own runner passes for it."""
        return MoERunner in other.__mro__ or NotImplemented

    def _forward_impl(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.fuses_router and (choices := routing.route(self, hidden_states)):
            return self.routed_experts.forward_modular(hidden_states, *choices)
        return super()._forward_impl(hidden_states, *args, **kwargs)


class QgemmMoEMethod:
    """Takes over from one of vLLM's methods once the weights are loaded."""

    is_monolithic = False  # so vLLM routes
    supports_pre_processed_weights = False

    def __init__(self, method: object, weights: expert_weights.Weights) -> None:
        vars(self).update(vars(method))
        self.weights, self.experts_cls = weights, QgemmMoEMethod  # vLLM logs that class's name

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        engine.announce()
        self.weights.process(layer)

    def apply(
        self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        return self.weights.apply(layer, x, topk_weights, topk_ids, layer.activation.value)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's modular kernels read one."""

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        """No tokens move between ranks: each adds its share in the runner's all-reduce."""


@functools.cache
def _extended(method: type) -> type:
    """It keeps the name, by which vLLM's weight loader tells the checkpoint's layout."""
    return type(method.__name__, (QgemmMoEMethod, method), {"__module__": __name__})


def _obstacle(layer: RoutedExperts) -> str | None:
    config = layer.moe_config
    parallel = config.moe_parallel_config
    sizes = config.hidden_dim, config.intermediate_size_per_partition
    unpadded = config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded
    needs = (name for name in vars(config) if name.startswith(("require_", "qat_")))
    if type(layer).__name__ not in ("RoutedExperts", "TransformersRoutedExperts"):
        return f"their layer is a {type(layer).__name__}"
    if config.is_lora_enabled:
        return "LoRA is on"
    if config.moe_backend != "auto":
        return f"moe_backend is {config.moe_backend!r}"
    if getattr(envs, "VLLM_MARLIN_INPUT_DTYPE", None):
        return "VLLM_MARLIN_INPUT_DTYPE is set"
    if parallel.dp_size > 1 or parallel.pcp_size > 1 or parallel.is_sequence_parallel:
        return "tokens are exchanged between ranks"
    if parallel.enable_eplb:
        return "the load balancer moves them"
    if layer.activation.value not in _GATES:
        return f"their activation is {layer.activation.value}"
    if any(
        each is not None for each in (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)
    ):
        return "their gate is clamped or scaled"
    if layer.apply_router_weight_on_input:
        return "the router weights their inputs"
    if sizes != unpadded or getattr(config, "tp_shard_with_padding", False):
        return "vLLM has padded them"
    if need := next((name for name in needs if getattr(config, name)), None):
        return f"the model sets {need}"
    return None if engine.card_obstacle() else _past_limits(layer, max(sizes))


def _past_limits(layer: RoutedExperts, row: int) -> str | None:
    """There the layer would run in Triton, which unpacks 4-bit weights on each call."""
    for limit, size, unit in (
        ("groups", layer.local_num_experts, "experts"),
        ("topk", layer.top_k, "experts a token"),
        ("moe_row", row, "values in a row"),
    ):
        if size > native.limit(limit):
            return f"the native layer takes at most {native.limit(limit)} {unit}"
    return None
