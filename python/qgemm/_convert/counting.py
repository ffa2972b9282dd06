"""Makes the `num_parameters` of transformers' and diffusers' models count quantized weights."""

import copy
import functools
import math
from typing import Any

from torch import nn

from qgemm.nn import Experts, Linear


def count_quantized_weights(model: nn.Module) -> None:
    """They sum `parameters()`, and codes are buffers. So each model gets a method of its own."""
    for module in model.modules():
        if hasattr(type(module), "num_parameters"):
            vars(module).pop("num_parameters", None)
            # The copy shares the model's tables. A cycle would keep a deleted model's memory.
            vars(module)["num_parameters"] = functools.partial(_num_parameters, copy.copy(module))


def _num_parameters(model: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
    floats: int = model.num_parameters(only_trainable, *args, **kwargs)
    return floats if only_trainable else floats + sum(map(_weights, model.modules()))


def _weights(layer: Any) -> int:
    if isinstance(layer, Linear):
        return layer.in_features * layer.out_features
    if not isinstance(layer, Experts):
        return 0
    # Its stacks may be filled out with idle channels.
    stacks: Any = (stack for stack in layer.children() if hasattr(stack, "_shape"))
    padded = sum(math.prod(stack._shape) for stack in stacks)
    return int(padded // layer.down_proj._shape[-1] * layer.intermediate_size)
