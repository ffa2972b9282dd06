"""What the grouped GEMMs and the MoE layer must give, worked out in float64."""

import torch

from tests.support import oracles
from tests.support.operands import BF16, INT8

_FP8_STEP = 2.0**-4 + 2.0**-10  # half of E4M3's, and room for a cast by way of float16
_FP8_FLOOR = 2.0**-9 / 448  # of a row's largest value: a whole step between subnormal codes
_INT8_STEP = 0.51 / 127  # of a row's largest value
_SPARSE_FP8_SUM = 2.0**-6  # of the terms' magnitudes: what Hopper drops from a sum of four
_APPROXIMATION = 2.0**-10  # of |gate|: the fastest exponentials and tanh
_UNDERFLOW = 2.0**-24  # float16's smallest step


def grouped(a, b, a_scales, b_scales, bias, spans, block_scaled=False):
    """Like `oracles.gemm`, for groups that span rows (start, end). Other rows are zero."""
    value, error = (a.new_zeros(len(a), b.shape[2], dtype=torch.float64) for _ in range(2))
    for group, (start, end) in enumerate(spans):
        if start == end:
            continue
        rows, addend = slice(start, end), None if bias is None else bias[group]
        if a_scales is None:
            addend = 0 if addend is None else addend.double()
            left, right = a[rows].double(), b[group].double()
            value[rows] = left @ right + addend
            # Tensor cores may truncate, which doubles the error of each addition.
            size = left.abs() @ right.abs() + abs(addend)
            error[rows] = 2 * (a.shape[1] + 1) * oracles.ROUNDOFF * size
        else:
            scales = a_scales[rows] if len(a_scales) > 1 else a_scales, b_scales[group]
            value[rows], error[rows] = oracles.gemm(
                a[rows], b[group], *scales, addend, block_scaled=block_scaled
            )
    return value, error


def dequantized(weights, scales, expert):
    weight = weights[expert].double()
    if scales is None:
        return weight
    scales = scales[expert].double()
    if scales.dim() < 2 or scales.shape == (len(weight), 1):
        return weight * scales.reshape(-1, 1)
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return weight * spread[: weight.shape[0], : weight.shape[1]]


def factors(gate, up, activation):
    """The two numbers whose product is a hidden unit."""
    return oracles.activated(activation, gate)[0], oracles.up_factor(activation, up)


def routes(topk_ids, count, expert_map=None):
    """Each local expert that was chosen, with the tokens and the places of its choices."""
    local = dict(enumerate(range(count) if expert_map is None else expert_map.tolist()))
    for chosen in topk_ids.unique().tolist():
        if 0 <= local.get(chosen, -1) < count:
            yield local[chosen], *(topk_ids == chosen).nonzero(as_tuple=True)


def layer(
    x,
    w13,
    w2,
    w13_scales,
    w2_scales,
    topk_weights,
    topk_ids,
    activation="silu",
    expert_map=None,
    w13_bias=None,
    w2_bias=None,
    quantized=lambda rows: rows,
    codes=None,
):
    """The exact result, and for each element a bound on the error of any sound backend.

    The bound allows hidden units to be quantized per token or finer, to the dtype `codes` or else
    to that of the weights, and every step to be rounded to the dtype of `x`.

    It holds for what `expert_cases.Layer` builds: an `x` that quantizes exactly, sums in the first
    GEMM that are exact, and four terms in each sum of the second.
    """
    unit = 2.0**-8 if x.dtype == BF16 else 2.0**-11
    value, error = (torch.zeros_like(x, dtype=torch.float64) for _ in range(2))

    def project(rows, weight, bias):
        addend = 0 if bias is None else bias[expert].double()
        total = rows @ weight.T
        size, terms = total.abs() + abs(addend), rows.abs() @ weight.abs().T
        return total + addend, 2 * unit * size + 2.0**-16 * terms + _UNDERFLOW

    for expert, tokens, places in routes(topk_ids, len(w13), expert_map):
        first, second = dequantized(w13, w13_scales, expert), dequantized(w2, w2_scales, expert)
        both, both_slack = project(quantized(x[tokens].double()), first, w13_bias)
        (gate, up), (gate_slack, up_slack) = both.tensor_split(2, 1), both_slack.tensor_split(2, 1)
        left, left_slack = oracles.activated(activation, gate, gate_slack)
        left_slack += _APPROXIMATION * gate.abs()
        right = oracles.up_factor(activation, up)
        hidden = left * right
        reach = (left.abs() + left_slack) * (right.abs() + up_slack) * (1 + unit) ** 3 + _UNDERFLOW
        reach = reach + _quantizing_slack(reach, codes or w13.dtype)
        down, slack = project(quantized(hidden), second, w2_bias)
        slack += (1 + 2 * unit) * (reach - hidden.abs()) @ second.abs().T
        weights = topk_weights[tokens, places, None].double()
        value.index_add_(0, tokens, weights * down)
        error.index_add_(0, tokens, weights.abs() * slack + _UNDERFLOW)
    return value, error


def _quantizing_slack(magnitudes, dtype):
    if dtype.itemsize > 1 or not magnitudes.numel():
        return 0
    largest = magnitudes.amax(1, keepdim=True)
    if dtype == INT8:
        return _INT8_STEP * largest
    return (_FP8_STEP + _SPARSE_FP8_SUM) * magnitudes + _FP8_FLOOR * largest
