"""Llama 4's float experts, which transformers reads from compressed-tensors' files one by one."""

from typing import Any

from torch import Tensor
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter

from qgemm.nn import DOWN, GATE_UP

_EXPERTS = "feed_forward.experts"
_PROJECTIONS = {GATE_UP: ("gate_proj", "up_proj"), DOWN: ("down_proj",)}


def conversions(model: Any) -> list[WeightConverter]:
    """What stacks them again."""
    return [
        WeightConverter(
            [f"{_EXPERTS}.*.{part}.weight" for part in parts],
            f"{_EXPERTS}.{stack}",
            operations=[
                MergeModulelist(dim=0),
                *[Concatenate(dim=1)] * (len(parts) > 1),
                Transpose(1, 2),
            ],
        )
        for stack, parts in _PROJECTIONS.items()
        if _has_experts(model)
    ]


def unstacked(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """`tensors`, with a linear layer's weight for each expert and projection."""
    result = dict(tensors)
    for key in tensors if _has_experts(model) else ():
        name, _, stack = key.rpartition(".")
        if name.endswith(_EXPERTS):
            for expert, matrix in enumerate(result.pop(key)):
                weights = matrix.t().chunk(len(_PROJECTIONS[stack]))
                for part, weight in zip(_PROJECTIONS[stack], weights, strict=True):
                    result[f"{name}.{expert}.{part}.weight"] = weight
    return result


def _has_experts(model: Any) -> bool:
    return any(type(module).__name__ == "Llama4TextExperts" for module in model.modules())
