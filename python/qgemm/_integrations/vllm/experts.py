"""MoE layers. vLLM's method still makes and loads the weights, and its runner communicates."""

import functools
import math
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts

from qgemm._backends import native
from qgemm._core.epilogue import SWIGLU_OAI_LIMIT, SWIGLU_OAI_SLOPE, ExpertGate
from qgemm._integrations.vllm import engine, expert_weights, routing

_GATES = ("silu", "gelu", "gelu_tanh")  # which have the same names in vLLM
_LAYERS = ("RoutedExperts", "TransformersRoutedExperts", "GptOssRoutedExperts")
_STEP_LIMIT = 7.0  # of vLLM's "swiglustep", unless the model gives one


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
        if engine.verdict(layers, _obstacle(layer, weights) or weights.obstacle(layer))[0]:
            layer.quant_method = _extended(method.__class__)(method, weights, _gate(layer))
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

    def __init__(self, method: object, weights: expert_weights.Weights, gate: ExpertGate) -> None:
        vars(self).update(vars(method))
        self.weights, self.gate = weights, gate
        self.experts_cls = QgemmMoEMethod  # vLLM logs that class's name

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        engine.announce()
        self.weights.process(layer)

    def apply(
        self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        return self.weights.apply(layer, x, topk_weights, topk_ids, self.gate)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's modular kernels read one."""

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        """No tokens move between ranks: each adds its share in the runner's all-reduce."""


@functools.cache
def _extended(method: type) -> type:
    """It keeps the name, by which vLLM's weight loader tells the checkpoint's layout."""
    return type(method.__name__, (QgemmMoEMethod, method), {"__module__": __name__})


def _gate(layer: RoutedExperts) -> ExpertGate | None:
    """The layer's, if `fused_moe` has it."""
    name, limit = layer.activation.value, layer.swiglu_limit
    slope = 1 if layer.swiglu_alpha is None else layer.swiglu_alpha
    scaling = slope, layer.swiglu_beta or 0
    is_oai = (limit, *scaling) == (SWIGLU_OAI_LIMIT, SWIGLU_OAI_SLOPE, 1)
    if name == "swigluoai" or (name == "swigluoai_uninterleave" and is_oai):
        return ExpertGate("swiglu_oai") if is_oai or (limit, *scaling) == (None, 1, 0) else None
    if scaling != (1, 0) or not (limit is None or 0 < limit < math.inf):
        return None
    if name == "swiglustep":
        return ExpertGate("silu", True, limit or _STEP_LIMIT, limit or _STEP_LIMIT, "output")
    if name == "silu" or (name in _GATES and limit is None):
        return ExpertGate(name, True, limit, limit)
    return None


def _obstacle(layer: RoutedExperts, weights: expert_weights.Weights) -> str | None:
    config = layer.moe_config
    parallel = config.moe_parallel_config
    sizes = config.hidden_dim, config.intermediate_size_per_partition
    unpadded = config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded
    needs = (name for name in vars(config) if name.startswith(("require_", "qat_")))
    if type(layer).__name__ not in _LAYERS:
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
    if _gate(layer) is None or (layer.activation.value == "swigluoai") != weights.interleaved:
        names = (name for name in ("limit", "alpha", "beta") if getattr(layer, f"swiglu_{name}"))
        options = "".join(f", with {name} {getattr(layer, f'swiglu_{name}')}" for name in names)
        return f"their activation is {layer.activation.value}{options}"
    is_padded = sizes != unpadded or getattr(config, "tp_shard_with_padding", False)
    if is_padded and not weights.pads_with_zeros:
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
