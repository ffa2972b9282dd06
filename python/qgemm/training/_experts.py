"""A layer's experts as one node of autograd's graph, with no pass that only moves values.

Each choice is a row, and rows are sorted by expert. Those that name none come last, as zeros.

    step          forward                              backward
    quantize      the tokens, read where they lie      the result's gradient, likewise
    GEMM          gate and up                          down's two gradients
    quantize      the gate, times the router's weight  the gate's gradient; the weight's is a sum
    GEMM          down                                 gate and up's two gradients
    sum           each token's rows                    the same

Since the router's weights come before the down GEMM, its result is not kept.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qgemm._core.sources import Gate
from qgemm._ops import sum_each_group, sum_rows
from qgemm.training import _operands
from qgemm.training._autograd import checked_bias, first_derivatives, forward_operand, saved_columns
from qgemm.training._recipe import ACTIVATION, GRADIENT, WEIGHT, Recipe

Projection = tuple[Tensor, Tensor | None]  # weights [E, N, K] and biases [E, N]


def sort_choices(ids: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's choice, each choice's row [T, topk], and where each expert's rows end."""
    experts, order = ids.flatten().masked_fill(ids.flatten() < 0, count).sort(stable=True)
    each = torch.arange(count, dtype=ids.dtype, device=ids.device)
    rows = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=ids.device))
    return order, rows.view(ids.shape), torch.searchsorted(experts, each, right=True)


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    first: Projection,
    second: Projection,
    activation: str,
    interleaved: bool,
    recipe: Recipe,
) -> Tensor:
    """[T, H] from `x` [T, H], and the router's `ids` and `weights` [T, topk]."""
    count = first[0].shape[0]
    order, rows, offsets = sort_choices(ids, count)
    first_bias = checked_bias(x, *first, offsets, recipe)
    second_bias = checked_bias(x.new_empty(0, first[0].shape[1] // 2), *second, offsets, recipe)
    factors = weights.float().flatten().gather(0, order)
    routing = order // max(ids.shape[1], 1), rows, offsets
    options = activation, interleaved, recipe, torch.is_grad_enabled()
    y, _ = _ExpertGemms.apply(x, first[0], first_bias, factors, second[0], *routing, *options)
    if second_bias is None or not ids.numel():
        return y
    is_routed = (ids >= 0) & (ids < count)
    table, shares = (
        functional.pad(second_bias.float(), (0, 0, 0, 1)),
        weights.float().where(is_routed, 0),
    )
    biases = functional.embedding_bag(
        ids.where(is_routed, count), table, mode="sum", per_sample_weights=shares
    )
    return (y + biases).to(y.dtype)


class _ExpertGemms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        first: Tensor,
        bias: Tensor | None,
        factors: Tensor,
        second: Tensor,
        tokens: Tensor,
        rows: Tensor,
        offsets: Tensor,
        activation: str,
        interleaved: bool,
        recipe: Recipe,
        coded: bool,
    ) -> tuple[Tensor, Tensor]:
        wants_dx, wants_first, _, _, wants_second = ctx.needs_input_grad[:5]
        wants_gate = any(ctx.needs_input_grad[:4])
        x_rows, x_columns = _operands.dual(x, recipe, ACTIVATION, offsets, tokens)
        first_rows, *first_saved = forward_operand(first, recipe, WEIGHT, None, wants_dx, coded)
        both = _operands.by_weight(x_rows, first_rows, offsets, bias, x.dtype)
        del x_rows, first_rows
        gate = Gate(activation, interleaved, factors)
        hidden_rows, hidden_columns, _, _ = _operands.of_gate(both, gate, recipe, offsets)
        second_rows, *second_saved = forward_operand(
            second, recipe, WEIGHT, None, wants_gate, coded
        )
        results = _operands.by_weight(hidden_rows, second_rows, offsets, None, x.dtype)

        link = x.new_empty(0)  # as a result, it leads back to the inputs, which codes do not
        ctx.save_for_backward(
            *((x_columns.data, x_columns.scales) if wants_first else (None, None)),
            *((hidden_columns.data, hidden_columns.scales) if wants_second else (None, None)),
            *(*first_saved, *second_saved, both if wants_gate else None),
            *(factors, tokens, rows, offsets, link),
        )
        ctx.recipe, ctx.activation, ctx.interleaved = recipe, activation, interleaved
        ctx.dtypes = first.dtype, None if bias is None else bias.dtype, second.dtype
        return sum_rows(results, rows), link

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *saved, link = ctx.saved_tensors
        with torch.no_grad():
            grads = _gradients(ctx, dy, *saved)
        return *first_derivatives(grads, link, dy), *(None,) * 7


def _gradients(ctx: Any, dy: Tensor, *saved: Any) -> list[Any]:
    x, x_scales, hidden, hidden_scales, first, first_scales, second, second_scales = saved[:8]
    both, factors, tokens, rows, offsets = saved[8:]
    recipe, (first_dtype, bias_dtype, second_dtype) = ctx.recipe, ctx.dtypes
    count, wants_bias = tokens.shape[0], ctx.needs_input_grad[2]
    dx = d_first = d_bias = d_factors = d_second = None

    dy_rows, dy_columns = _operands.dual(dy, recipe, GRADIENT, offsets, tokens)
    if hidden is not None:
        columns = saved_columns(hidden, hidden_scales, recipe, ACTIVATION, offsets, dy_columns.k)
        d_second = _operands.over_tokens(dy_columns, columns, count, offsets, second_dtype)
    if both is not None:
        columns = saved_columns(second, second_scales, recipe, WEIGHT, None, dy.shape[1])
        d_hidden = _operands.by_weight(dy_rows, columns, offsets, None, dy.dtype)
        del dy_rows, dy_columns
        gate = Gate(ctx.activation, ctx.interleaved, factors, d_hidden)
        d_rows, d_columns, d_factors, d_both = _operands.of_gate(
            both, gate, recipe, offsets, wants_bias
        )
        if x is not None:
            columns = saved_columns(x, x_scales, recipe, ACTIVATION, offsets, d_columns.k)
            d_first = _operands.over_tokens(d_columns, columns, count, offsets, first_dtype)
        if wants_bias:
            d_bias = sum_each_group(d_both, offsets).to(bias_dtype)
        if first is not None:
            columns = saved_columns(first, first_scales, recipe, WEIGHT, None, both.shape[1])
            dx = sum_rows(_operands.by_weight(d_rows, columns, offsets, None, dy.dtype), rows)
    return [dx, d_first, d_bias, d_factors if ctx.needs_input_grad[3] else None, d_second]
