"""A linear layer's three GEMMs, dense or grouped, as one node of autograd's graph."""

from typing import Any

import torch
from torch import Tensor

from qgemm._core import checks
from qgemm._core.operand import Operand
from qgemm._ops import bias_vector, check_by_weight, group_bias, refusal, sum_each_group
from qgemm.training import _cache, _gathered, _operands
from qgemm.training._recipe import ACTIVATION, GRADIENT, WEIGHT, Recipe, format_of


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    recipe: Recipe | None,
    need_grad: bool = True,
) -> Tensor:
    """`x` [..., K] by `weight` [N, K], or by [G, N, K] with `offsets`."""
    bias, (n, k) = checked_bias(x, weight, bias, offsets, recipe), weight.shape[-2:]
    keeps_codes = need_grad and recipe is not None and torch.is_grad_enabled()
    matrix = x.reshape(1, k) if x.dim() == 1 else x.flatten(0, -2)
    y, _ = _LinearGemms.apply(matrix, weight, bias, offsets, recipe, keeps_codes)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], n)


def checked_bias(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None, recipe: Recipe | None
) -> Tensor | None:
    """Check a layer's arguments, and return the bias as its GEMM takes it."""
    checks.dtype("x", x, checks.FLOATS)
    checks.dtype("weight", weight, checks.FLOATS)
    checks.same_device("x", x, "weight", weight)
    is_gathered = isinstance(weight, _gathered.GatheredWeight)
    if is_gathered and (recipe is None or recipe.format != _gathered.RECIPE.format):
        raise _gathered.refusal("Plain precision" if recipe is None else repr(recipe.format))
    if recipe is None:
        checks.dtype("x", x, (weight.dtype,), ", to match weight, unless a recipe is in force")
    if weight.dim() != (2 if offsets is None else 3):
        raise checks.bad_shape("weight", weight, "shape (N, K)" if offsets is None else "rank 3")
    n, k = weight.shape[-2:]
    if not x.dim() or x.shape[-1] != k:
        raise checks.bad_shape("x", x, f"shape (..., {k})", weight=weight)
    if offsets is None:
        bias = bias_vector(bias, n)
    elif weight.shape[0] != (count := offsets.shape[0]):
        raise checks.bad_shape("weight", weight, f"shape ({count}, N, K): a matrix for each group")
    else:
        bias = group_bias("bias", bias, count, n)
    if not torch.compiler.is_compiling():
        check_by_weight("x", x.shape, "weight", weight.shape)
    return bias


def forward_operand(
    values: Tensor,
    recipe: Recipe | None,
    role: str,
    offsets: Tensor | None,
    wanted: bool,
    coded: bool,
) -> tuple[Operand, Tensor | None, Tensor | None]:
    """The rows, then what to save if the columns are `wanted`: `coded`, or else as `values`."""
    if isinstance(values, _gathered.GatheredWeight):
        # The columns are views, so that FSDP2 can free them until the backward pass.
        codes, scales = values.codes, values.scales
        rows = _coded(codes, scales, _gathered.RECIPE, role, codes.shape[-1])
        return (rows, codes.mT, scales.mT) if wanted else (rows, None, None)
    if role == WEIGHT and recipe is not None and (kept := _cache.codes(values, recipe)) is not None:
        rows, columns = kept
        if coded:
            return (rows, columns.data, columns.scales) if wanted else (rows, None, None)
        return rows, values if wanted else None, None
    if wanted and coded:
        rows, columns = _operands.dual(values, recipe, role, offsets)
        return rows, columns.data, columns.scales
    return _operands.along_rows(values, recipe, role), values if wanted else None, None


def saved_columns(
    data: Tensor, scales: Tensor | None, recipe: Recipe | None, role: str, offsets: Any, length: int
) -> Operand:
    if scales is None or recipe is None:
        return _operands.dual(data, recipe, role, offsets)[1]
    return _coded(data, scales, recipe, role, length)


def _coded(data: Tensor, scales: Tensor, recipe: Recipe, role: str, length: int) -> Operand:
    if role == WEIGHT:  # the tensor cores read FP8 only along K
        data, scales = data.contiguous(), scales.contiguous()
    return Operand(format_of(recipe, role), data, scales, length)


class _LinearGemms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        offsets: Tensor | None,
        recipe: Recipe | None,
        coded: bool,
    ) -> tuple[Tensor, Tensor]:
        wants_dx, wants_dw = ctx.needs_input_grad[:2]
        x_rows, *x_saved = forward_operand(x, recipe, ACTIVATION, offsets, wants_dw, coded)
        w_rows, *w_saved = forward_operand(weight, recipe, WEIGHT, None, wants_dx, coded)
        link = x.new_empty(0)  # as a result, it leads back to the inputs, which codes do not
        ctx.save_for_backward(*x_saved, *w_saved, offsets, link)
        ctx.recipe, ctx.weight_dtype = recipe, weight.dtype
        ctx.bias_dtype = None if bias is None else bias.dtype
        return _operands.by_weight(x_rows, w_rows, offsets, bias, x.dtype), link

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *saved, link = ctx.saved_tensors
        with torch.no_grad():
            grads = _gradients(ctx, dy, *saved)
        return *first_derivatives(grads, link, dy), None, None, None


def first_derivatives(grads: list[Any], link: Tensor, dy: Tensor) -> list[Any]:
    """`grads`, which refuse to be differentiated again."""
    if not torch.is_grad_enabled():
        return grads
    refused = refusal("A layer's backward pass", {"its inputs": link, "dy": dy})
    return [None if grad is None else grad + refused for grad in grads]


def _gradients(ctx: Any, dy: Tensor, *saved: Any) -> list[Any]:
    x, x_scales, weight, weight_scales, offsets = saved
    recipe, (tokens, n) = ctx.recipe, dy.shape
    dx = dw = db = None
    if x is not None:
        dy_rows, dy_columns = _operands.dual(dy, recipe, GRADIENT, offsets)
        x_columns = saved_columns(x, x_scales, recipe, ACTIVATION, offsets, dy_columns.k)
        dw = _operands.over_tokens(dy_columns, x_columns, tokens, offsets, ctx.weight_dtype)
    elif weight is not None:
        dy_rows = _operands.along_rows(dy, recipe, GRADIENT)
    if weight is not None:
        w_columns = saved_columns(weight, weight_scales, recipe, WEIGHT, None, n)
        dx = _operands.by_weight(dy_rows, w_columns, offsets, None, dy.dtype)
    if ctx.needs_input_grad[2]:
        sums = dy.sum(0, dtype=torch.float32) if offsets is None else sum_each_group(dy, offsets)
        db = sums.to(ctx.bias_dtype)
    return [dx, dw, db]
