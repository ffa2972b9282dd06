"""Quantizes a whole model."""

import functools
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from qgemm.nn._experts import Experts
from qgemm.nn._float_layers import check_weight, is_float_linear
from qgemm.nn._linear import Linear
from qgemm.nn._weights import scheme_named

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    format: str = "fp8",
    *,
    skip: Iterable[str] = ("lm_head",),
    progress: bool = False,
) -> Model:
    """Replace the linear layers and the stacked experts in `model` with quantized ones, in place.

    `nn.Linear` and transformers' `Conv1D` become `Linear`, and experts become `Experts`. Layers go
    one at a time, so the peak memory is the model plus one layer. Those that the model needs as
    they are (tied layers, MoE routers, layers that compute something else) stay, and the logger
    `qgemm.nn` names them. The new layers keep the hooks of the old.

    Args:
        model: any module. A bare layer has no parent to change, so its replacement is returned.
        format: any that `Linear.from_float` takes.
        skip: fnmatch patterns for layers to leave alone. Each is tried on the ends of a layer's
            dotted name: `"down_proj"`, `"mlp.*"` and `"layers.0.*"` all match
            `model.layers.0.mlp.down_proj`.
        progress: whether to show a progress bar.
    """
    from qgemm._convert import swap_layers  # which imports this package

    scheme_named(format)
    label = f"quantizing to {format}" if progress else None
    replacement = functools.partial(quantize_layer, format=format)
    return swap_layers(model, skip, replacement, check=check_weight, progress=label)


def quantize_layer(layer: nn.Module, format: str) -> nn.Module:
    return (Linear if is_float_linear(layer) else Experts).from_float(layer, format)
