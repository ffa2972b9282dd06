"""What the quantizers of experts in training may compute as they load, so that it is never stored.

Each has its formula in torch. The values are rounded to the dtype of `x`, and then quantized.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qgemm._core.epilogue import ACTIVATIONS, SWIGLU_OAI_LIMIT, SWIGLU_OAI_SLOPE

_aten = torch.ops.aten


def _oai_backward(grad: Tensor, gate: Tensor) -> Tensor:
    return _aten.silu_backward(grad, SWIGLU_OAI_SLOPE * gate).masked_fill(
        gate > SWIGLU_OAI_LIMIT, 0
    )


# For each activation that a `Gate` may have: its input's gradient, from its result's and the input.
BACKWARDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": _aten.silu_backward,
    "gelu": _aten.gelu_backward,
    "gelu_tanh": lambda grad, gate: _aten.gelu_backward(grad, gate, approximate="tanh"),
    "swiglu_oai": _oai_backward,
}


class Gather(NamedTuple):
    """Some rows of `x`."""

    picks: Tensor  # contiguous int64 [T], each of which names a row

    def values(self, x: Tensor, in_groups: Tensor) -> Tensor:
        return x[self.picks]


class Gate(NamedTuple):
    """The hidden units [T, I] of `x` [T, 2I], times `weights`. With `grad`, the gradient of `x`."""

    activation: str
    interleaved: bool  # whether gate and up channels alternate, or the gate's come first
    weights: Tensor  # float32 [T]; it and the rest are contiguous
    grad: Tensor | None = None  # [T, I]: that of the weighted units
    weights_grad: Tensor | None = None  # float32 [T], written if there is a `grad`
    kept: Tensor | None = None  # gets the values, if they are wanted after all

    def values(self, x: Tensor, in_groups: Tensor) -> Tensor:
        """It fills the two outputs. Rows that are not `in_groups` [T, 1] give zeros."""
        activation, weights, wide = ACTIVATIONS[self.activation], self.weights[:, None], x.float()
        gate, up = (wide[:, ::2], wide[:, 1::2]) if self.interleaved else wide.chunk(2, 1)
        active, factor = activation.function(gate), activation.of_up(up)
        if self.grad is None:
            result = active * factor * weights
        else:
            assert self.weights_grad is not None
            self.weights_grad.copy_(torch.where(in_groups, self.grad * active * factor, 0).sum(1))
            grad = self.grad * weights
            halves = [BACKWARDS[self.activation](grad * factor, gate), grad * active]
            if self.activation == "swiglu_oai":
                halves[1].masked_fill_(up.abs() > SWIGLU_OAI_LIMIT, 0)
            result = torch.stack(halves, 2 if self.interleaved else 1).flatten(1)
        result = torch.where(in_groups, result, 0).to(x.dtype)
        return result if self.kept is None else self.kept.copy_(result)
