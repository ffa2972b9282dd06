"""Keeps the layers that `fuse_qkv_projections` makes quantized.

It gives an attention module a new `nn.Linear`, and then copies the projections' values into that.
"""

from typing import Any

import torch
from torch import nn

from qgemm._core.formats import SCHEMES
from qgemm.nn import Linear

_SOURCES = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
}


def quantize_fused_projection(attention: nn.Module, name: str, layer: Any) -> nn.Module | None:
    """A hook for the registering of any module, which returns what to register in its place."""
    if name not in _SOURCES or type(layer) is not nn.Linear:
        return None
    sources: list[Any] = [getattr(attention, each, None) for each in _SOURCES[name]]
    if not hasattr(attention, "fuse_projections") or {*map(type, sources)} != {Linear}:
        return None
    if len({each.format for each in sources}) > 1:
        return None
    options: Any = {"device": layer.weight.device, "dtype": layer.weight.dtype}
    sizes, format = (layer.in_features, layer.out_features), sources[0].format
    new = Linear(*sizes, layer.bias is not None, format, **options).train(attention.training)
    weight = SCHEMES[format].weight
    if not (weight.sparse or any(each.out_features % weight.block_rows for each in sources)):
        # With the same codes the copy changes nothing, so no weight is rounded twice.
        states = [each.state_dict() for each in sources]
        keys = [key for key in states[0] if key != "bias"]
        new.load_state_dict({key: torch.cat([s[key] for s in states]) for key in keys}, False)
    return new
