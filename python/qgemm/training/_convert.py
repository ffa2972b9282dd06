"""Swaps a model's linear layers and stacked experts for ones that follow the recipe in force."""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from qgemm._convert import Model, skip_patterns, swap_layers
from qgemm._core import checks
from qgemm._core.epilogue import ExpertGate
from qgemm._core.sources import BACKWARDS
from qgemm.nn import DOWN, Arithmetic, is_float_linear, recognize
from qgemm.training import _experts
from qgemm.training._layers import Layer, Linear, is_distributed, lowered, trainable_layers
from qgemm.training._recipe import Recipe, check_recipe, effective

logger = logging.getLogger("qgemm.nn")


def convert(
    model: Model, skip: Iterable[str] = ("lm_head",), *, recipe: Recipe | None = None
) -> Model:
    """Replace the layers that `qgemm.nn.quantize_model` would, in place, with trainable ones.

    The new layers hold the same parameters under the same names, so state dicts and optimizers
    stay valid. The logger `qgemm.nn` names the layers that must stay as they are.

    Args:
        model: Any module. A bare layer has no parent to change, so its replacement is returned.
        skip: fnmatch patterns for layers to leave alone, as for `quantize_model`.
        recipe: What the layers follow outside any `autocast` block. Those that were trainable
            already get it too, unless `skip` names them. None leaves their recipes as they are.
    """
    check_recipe(recipe)
    skip = skip_patterns(skip)
    model = swap_layers(model, skip, _converted, done=(Layer,))
    if recipe is not None:
        for layer in trainable_layers(model, skip):
            layer._recipe = recipe
    return model


class TransposedLinear(Layer):
    """Stands for transformers' `Conv1D`, whose weight is [in_features, out_features]."""

    weight: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return self._project(x, self.weight.t(), self.bias)


class Experts(Layer):
    """Stands for a layer's experts, with their parameters in their own layout."""

    def __init__(self, experts: nn.Module, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.arithmetic = arithmetic
        self.num_experts = getattr(experts, "num_experts", arithmetic.sizes(experts)[0])
        for name, parameter in experts.named_parameters():
            self.register_parameter(name, parameter)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        _check_routing(hidden_states, top_k_index, top_k_weights)
        arithmetic, recipe = self.arithmetic, effective(self._recipe)
        # Under expert parallelism the stacks hold only this rank's experts during a call.
        first, second = self._projection(arithmetic.first), self._projection(DOWN)
        is_local = not any(map(is_distributed, (hidden_states, first[0], second[0])))
        if recipe is not None and is_local and _fuses(arithmetic.gate):
            routed = lowered(hidden_states), top_k_index, top_k_weights
            gate = arithmetic.activation, arithmetic.interleaved
            return _experts.experts(*routed, first, second, *gate, recipe).to(hidden_states.dtype)
        order, rows, offsets = _experts.sort_choices(top_k_index, first[0].shape[0])
        both = self._project(hidden_states[order // top_k_index.shape[1]], *first, offsets)
        if arithmetic.interleaved:
            both = torch.cat([both[:, ::2], both[:, 1::2]], 1)
        choices = self._project(arithmetic.gate(both), *second, offsets)[rows]
        return (choices * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _weight_names(self) -> tuple[str, ...]:
        return self.arithmetic.names

    def _projection(self, name: str) -> _experts.Projection:
        (source,) = self.arithmetic.sources(name)
        weight, bias = getattr(self, source), getattr(self, f"{source}_bias", None)
        return weight.mT if self.arithmetic.is_transposed(name) else weight, bias


def _fuses(gate: ExpertGate) -> bool:
    """Whether the quantizers can compute it."""
    is_plain = gate.gated and gate.gate_limit is None and gate.up_limit is None
    return is_plain and gate.activation in BACKWARDS


def _check_routing(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    checks.dtype("top_k_index", ids, checks.INDICES)
    if x.dim() != 2:
        raise checks.bad_shape("hidden_states", x, "shape (T, H)")
    if ids.dim() != 2 or ids.shape[0] != x.shape[0]:
        raise checks.bad_shape("top_k_index", ids, "shape (T, topk)", hidden_states=x)
    if weights.shape != ids.shape:
        raise checks.bad_shape("top_k_weights", weights, "the same shape", top_k_index=ids)


def _converted(layer: nn.Module) -> nn.Module:
    new: nn.Module
    if isinstance(layer, nn.Linear):
        new = Linear(layer.in_features, layer.out_features, device="meta")
        del new.weight, new.bias
        _share_state(new, layer)
    elif is_float_linear(layer):
        new = TransposedLinear()
        _share_state(new, layer)
    elif (found := recognize(layer)) is None:
        raise ValueError(
            f"model is a {type(layer).__name__}, whose arithmetic is not fused_moe's. It must be "
            "a layer's experts, or a module that holds layers."
        )
    elif not _is_usual(found):
        logger.warning("Not converted (these experts train as they are): %s", type(layer).__name__)
        return layer
    else:
        new = Experts(layer, found)
    new.training = layer.training
    return new


def _is_usual(arithmetic: Arithmetic) -> bool:
    """Whether it is two stacks, whose results the router weights as they are."""
    others = arithmetic.flattened, arithmetic.weighted_inputs, arithmetic.norm_arguments
    return len(arithmetic.names) == 2 and arithmetic.call == "routed" and not any(others)


def _share_state(new: nn.Module, layer: nn.Module) -> None:
    """Give `new` all that `layer` has in its state dict, which may be more than weight and bias."""
    for name in getattr(layer, "parametrizations", ()):
        # This adds the property that computes `name`. What it reads is replaced below.
        new.register_buffer(name, torch.empty(0))
        parametrize.register_parametrization(new, name, nn.Identity())
    new._parameters.update(layer._parameters)
    new._buffers.update(layer._buffers)
    new._non_persistent_buffers_set.update(layer._non_persistent_buffers_set)
    new._modules.update(layer._modules)
    for name in {"weight", "bias"} & vars(layer).keys():  # if they are plain attributes
        setattr(new, name, getattr(layer, name))
