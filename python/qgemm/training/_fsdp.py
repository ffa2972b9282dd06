"""Marks a model's weights for FSDP2's all-gather in FP8."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from qgemm._convert import Model, skip_patterns
from qgemm._core import checks
from qgemm.training._gathered import RECIPE, ShardedWeight
from qgemm.training._layers import is_distributed, trainable_layers


def enable_fp8_all_gather(model: Model, skip: Iterable[str] = ()) -> Model:
    """Have `fully_shard`, which must come later, gather the trainable layers' weights in FP8.

    Each rank quantizes its own shard, and the codes serve both passes. The layers must then run
    under `Recipe("fp8_block")`. Tied weights, and layers that are bound to another recipe, stay.

    Args:
        model: A model that `convert` has been through, and any `parallelize_module`.
        skip: fnmatch patterns for layers to leave alone, as for `convert`.
    """
    if not isinstance(model, nn.Module):
        raise checks.bad_type("model", model, "a torch.nn.Module")
    layers = [
        layer
        for layer in trainable_layers(model, skip_patterns(skip))
        if (layer._recipe or RECIPE).format == RECIPE.format
    ]
    if not layers:
        raise ValueError(
            f"model has no layer that could follow Recipe({RECIPE.format!r}). Call convert first."
        )
    if any(getattr(layer, "_is_fsdp_managed_module", False) for layer in layers):
        raise ValueError("model is under FSDP. Call enable_fp8_all_gather before fully_shard.")
    owners = Counter(id(each) for module in model.modules() for each in module._parameters.values())
    for layer in layers:
        weights = {name: layer._parameters.get(name) for name in layer._weight_names()}
        own = {name: w for name, w in weights.items() if w is not None and owners[id(w)] == 1}
        for name, weight in own.items():
            marked = _map_local(_marked, weight.detach())
            layer.register_parameter(name, nn.Parameter(marked, weight.requires_grad))
        # A state dict holds ordinary tensors, and a load may assign them as the parameters.
        layer.register_state_dict_post_hook(functools.partial(_map_state, _floats, [*own]))
        layer.register_load_state_dict_pre_hook(functools.partial(_map_state, _marked, [*own]))
    return model


def _floats(shard: Tensor) -> Tensor:
    return shard.floats if isinstance(shard, ShardedWeight) else shard


def _marked(shard: Tensor) -> Tensor:
    return ShardedWeight(_floats(shard))


def _map_local(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    if not is_distributed(tensor):
        return function(tensor)
    from qgemm.training import _tensor_parallel

    return _tensor_parallel.map_local(function, tensor)


def _map_state(
    function: Callable[[Tensor], Tensor],
    names: list[str],
    layer: nn.Module,
    state: dict[str, Any],
    prefix: str,
    *_: Any,
) -> None:
    for name in names:
        given = state.get(prefix + name)
        if isinstance(given, Tensor) and given is not layer._parameters.get(name):  # keep_vars
            state[prefix + name] = _map_local(function, given.detach())
