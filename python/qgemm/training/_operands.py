"""A layer's tensors as operands, in the formats that a recipe gives them, and their GEMMs."""

import torch
from torch import Tensor

from qgemm import _ops
from qgemm._core.operand import Operand
from qgemm._core.sources import Gate
from qgemm.training._recipe import ACTIVATION, GRADIENT, WEIGHT, Recipe, format_of


def along_rows(x: Tensor, recipe: Recipe | None, role: str) -> Operand:
    if recipe is None:
        return Operand.plain(x)
    return _ops.quantize_rows(x, format_of(recipe, role), recipe.rounding, role == GRADIENT)


def dual(
    x: Tensor,
    recipe: Recipe | None,
    role: str,
    offsets: Tensor | None = None,
    picks: Tensor | None = None,
) -> tuple[Operand, Operand]:
    """The rows of `x`, and its columns. `offsets` puts those of `x[picks]` in groups along K."""
    if recipe is None:
        return Operand.plain(x), Operand.plain(x.mT)
    hadamard = recipe.with_rht and role != WEIGHT
    if hadamard and offsets is None:  # as one group, which keeps its padding
        offsets = x.new_full((1,), x.shape[-2], dtype=torch.int64)
    format = format_of(recipe, role)
    return _ops.quantize_both(
        x, format, recipe.rounding, role == GRADIENT, offsets, hadamard, picks
    )


def of_gate(
    x: Tensor, gate: Gate, recipe: Recipe, offsets: Tensor, keep: bool = False
) -> tuple[Operand, Operand, Tensor, Tensor]:
    """`dual` of the gate's values. Then its weights' gradient, and if asked, the values."""
    format = format_of(recipe, ACTIVATION if gate.grad is None else GRADIENT)
    return _ops.quantize_gate(x, gate, format, recipe.rounding, offsets, recipe.with_rht, keep)


def by_weight(
    a: Operand, weight: Operand, offsets: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """A layer's result, or its input's gradient."""
    # Weights have both signs, so the tensor cores' own accumulators stay accurate. A sum over
    # tokens need not, and `over_tokens` keeps it in float32.
    return _ops.gemm(a, weight, dtype, bias, offsets, fast_accum=True)


def over_tokens(
    a: Operand, b: Operand, tokens: int, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """A weight's gradient."""
    if offsets is not None:
        return _ops.wgrad(a, b, tokens, offsets, dtype)
    if a.format.block is None or a.format.is_mx:
        return _ops.gemm(a, b, dtype)
    return _ops.wgrad(a, b, tokens, None, dtype)[0]
