"""Llama 4's float experts, which transformers reads from compressed-tensors' files one by one."""

from typing import Any

from torch import Tensor

from qgemm.nn import DOWN, GATE_UP

_EXPERTS = "feed_forward.experts"
_PROJECTIONS = {GATE_UP: ("gate_proj", "up_proj"), DOWN: ("down_proj",)}


def are_experts(module: Any) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def unstacked(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """`tensors`, with a linear layer's weight for each expert and projection."""
    result = dict(tensors)
    for key in tensors:
        name, _, stack = key.rpartition(".")
        if name.endswith(_EXPERTS):
            for expert, matrix in enumerate(result.pop(key)):
                weights = matrix.t().chunk(len(_PROJECTIONS[stack]))
                for part, weight in zip(_PROJECTIONS[stack], weights, strict=True):
                    result[f"{name}.{expert}.{part}.weight"] = weight
    return result
