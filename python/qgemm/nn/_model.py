"""Quantizes a whole model, and undoes that."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qgemm.nn._experts import Experts
from qgemm.nn._float_layers import DOWN, NORM, is_float_linear, with_parameters
from qgemm.nn._linear import Linear

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    format: str | Mapping[str, str | None] = "fp8",
    *,
    skip: Iterable[str] = ("lm_head",),
    progress: bool = False,
    fuse: bool = False,
) -> Model:
    """Replace the linear layers and the stacked experts in `model` with quantized ones, in place.

    `nn.Linear` and transformers' `Conv1D` become `Linear`, and experts become `Experts`. Layers go
    one at a time, so the peak memory is the model plus one layer. Those that the model needs as
    they are (tied layers, MoE routers, layers that compute something else) stay. The logger
    `qgemm.nn` names them, and gives the share of bytes that were quantized. The new layers keep
    the hooks of the old, their devices and their sharding.

    Args:
        model: any module. A bare layer has no parent to change, so its replacement is returned.
        format: any that `Linear.from_float` takes, or a mapping from patterns like those of `skip`
            to formats. The first that matches counts. A layer that gets None, or none, stays.
        skip: fnmatch patterns for layers to leave alone. Each is tried on the ends of a layer's
            dotted name: `"down_proj"`, `"mlp.*"` and `"layers.0.*"` all match
            `model.layers.0.mlp.down_proj`.
        progress: whether to show a progress bar.
        fuse: whether decoder layers like Llama's join q, k and v, and fuse their norms and MLP,
            wherever no gradient is recorded. The state dict stays the same.

    Raises:
        ValueError: if the model would be left with no quantized layer.
    """
    from qgemm._convert import fuse_layers, quantize_layers  # which imports this package

    model = quantize_layers(model, format, skip, progress)
    if fuse:
        fuse_layers(model)
    return model


def dequantize_model(model: Model) -> Model:
    """Replace the quantized layers in `model` with float ones that hold their values, in place.

    A bare layer has no parent to change, so its replacement is returned.
    """
    from qgemm._convert import dequantize_layers

    return dequantize_layers(model)


def quantize_layer(layer: nn.Module, format: str) -> nn.Module:
    return (Linear if is_float_linear(layer) else Experts).from_float(layer, format)


@torch.no_grad()
def to_float(layer: Any, trains: bool) -> nn.Module:
    """The float layer that a whole `Linear` or `Experts` stands for."""
    if isinstance(layer, Experts):
        tensors = _stacks(layer)
        new = with_parameters(layer._hollow, tensors)
        vars(new).update({"num_experts": layer.num_experts} if hasattr(new, "num_experts") else {})
        new._modules.update({NORM: layer.get_submodule(NORM)} if hasattr(layer, NORM) else {})
    else:
        tensors = {"weight": layer.weight.clone()}
        tensors |= {} if layer.bias is None else {"bias": layer.bias.detach()}
        with torch.device("meta"):
            new = with_parameters(layer._empty_float(), tensors)
    for name in tensors:
        new.get_parameter(name).requires_grad_(trains)
    return new


def _stacks(layer: Experts) -> dict[str, Tensor]:
    """The float module's parameters, without any idle channels."""
    layout, inner, padded = layer._float_layout, layer.intermediate_size, layer.down_proj._shape[-1]
    first, down = layer.stacks.values()

    def used(stack: Any) -> Any:
        return (
            stack if stack is None else stack.unflatten(1, (-1, padded))[:, :, :inner].flatten(1, 2)
        )

    tensors = layout.unstacked(layout.first, used(first.weight.clone()), used(first.bias))
    return tensors | layout.unstacked(DOWN, down.weight.clone()[..., :inner], down.bias)


def is_sharded(layer: nn.Module) -> bool:
    """Whether a float or quantized layer holds DTensors."""
    tensors = (*layer.named_parameters(), *layer.named_buffers())
    return any(hasattr(t, "device_mesh") for name, t in tensors if not name.startswith(NORM))


def parallel() -> Any:
    """The functions for sharded layers, whose imports take time that other programs are spared."""
    from qgemm.nn import _parallel

    return _parallel
