"""The norm and the gate that a quantizer may start with."""

import torch
from torch import Tensor

from qgemm._core.epilogue import ACTIVATIONS
from qgemm._core.problems import Glu, Norm


def values(prologue: Norm | Glu, x: Tensor, rows: slice) -> Tensor:
    """What some `rows` of `x` give the quantizer, in float32."""
    if isinstance(prologue, Glu):
        return _gated(prologue, x[rows])
    return _normalized(prologue, x, rows)


def wide(x: Tensor) -> Tensor:
    """The last bits of torch's sums and activations depend on the shape. Rounding hides them."""
    return x.float() if x.is_mps else x.double()


def _normalized(norm: Norm, x: Tensor, rows: slice) -> Tensor:
    total = x[rows].float() if norm.addend is None else x[rows].float() + norm.addend[rows]
    if norm.residual is not None:
        total = total + norm.residual[rows]
        norm.residual[rows] = total
        if norm.rounds_sum:
            total = norm.residual[rows].float()
    squares = wide(total).square().sum(1, keepdim=True).float()
    normal = total * torch.rsqrt(wide(squares) / x.shape[1] + norm.eps).float()
    result = (normal.to(x.dtype).float() if norm.rounds_normal else normal) * norm.weight
    return result.to(x.dtype).float() if norm.rounds_result else result


def _gated(prologue: Glu, x: Tensor) -> Tensor:
    activation, (gate, up) = ACTIVATIONS[prologue.activation], wide(x).chunk(2, 1)
    if prologue.rounds:
        return (activation.function(gate).to(x.dtype) * activation.of_up(up).to(x.dtype)).float()
    return activation.gate(gate, up).float()
