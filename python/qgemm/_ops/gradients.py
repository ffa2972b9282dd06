"""The private ops under the grouped products of `qgemm.training`, which checks their arguments.

Each side of a product comes as lines along the contracted axis, with its scales and its format.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._backends import token_blocks
from qgemm._backends.encodings import Coded, Operand
from qgemm._ops import checks, formats, limits, outputs
from qgemm._ops.formats import FORMATS
from qgemm._ops.library import op
from qgemm._ops.quantize import block_major, empty_results

_SIDES = "".join(f"Tensor {n}, Tensor? {n}_scales, str? {n}_format, " for n in "ab")
_GRADIENT = f"{_SIDES}SymInt tokens, Tensor? ends"


def _empty_groups(x: Tensor, ends: Tensor, format: str, *_: Any) -> tuple[Tensor, ...]:
    (tokens, k), scaling = x.shape, FORMATS[format].scaling
    block = [1, token_blocks.block_length(scaling)] if scaling == "block" else None
    padded = x.new_empty(()).expand(k, token_blocks.padded_length(scaling, tokens, ends.shape[0]))
    (codes, scales), (columns, column_scales) = (
        empty_results(values, format, False, block) for values in (x, padded)
    )
    if scaling == "line":
        column_scales = column_scales.new_empty(k, ends.shape[0])
    if scaling != "mx":
        scales, column_scales = block_major(scales), block_major(column_scales)
    return codes, scales, columns, column_scales


@op(
    "_quantize_groups(Tensor x, Tensor ends, str format, str rounding, bool gradient, "
    "bool hadamard) -> (Tensor, Tensor, Tensor, Tensor)",
    fake=_empty_groups,
)
def quantize_groups(
    x: Tensor, ends: Tensor, format: str, rounding: str, gradient: bool, hadamard: bool
) -> tuple[Tensor, ...]:
    """The codes and scales of `x` [T, K], then those of its columns, in `token_blocks`."""
    scaling, rule = FORMATS[format].scaling, formats.rule_of(format, gradient)
    tokens, k = limits.matrix("x", x.shape)
    padded = token_blocks.padded_length(scaling, tokens, len(ends))
    limits.matrix("x, with each group padded to whole blocks,", (padded, k))
    backend = _backends.select("quantize_groups", x.device)
    results = _empty_groups(x, ends, format)
    rows, columns = (Coded(*(part[None] for part in pair)) for pair in (results[:2], results[2:]))
    if x.numel():
        backend.quantize_groups(
            x[None], ends, rows, columns, scaling, rule, rounding == "up", hadamard
        )
        return results
    for codes, scales in (rows, columns):
        codes.zero_()
        scales.fill_(rule.least_scale)
    return results


def check_by_weight(left: str, rows: Sequence[int], right: str, weights: Sequence[int]) -> None:
    """The limits of `rows` [..., K] by `weights` [N, K] or [G, N, K]."""
    m, _ = limits.matrix(left, rows)
    limits.stack(right, weights)
    limits.result(left, m, right, weights[-2])


def _empty_rows(out_dtype: torch.dtype, *inputs: Any) -> Tensor:
    a, b = inputs[0], inputs[3]
    return a.new_empty((a.shape[0], b.shape[1]), dtype=out_dtype)


@op(
    f"_grouped_matmul(ScalarType out_dtype, {_SIDES}SymInt k, Tensor ends, Tensor? bias) -> Tensor",
    fake=_empty_rows,
)
def grouped_matmul(out_dtype: torch.dtype, *inputs: Any) -> Tensor:
    """[T, N] from the T lines of `a` and each group's N lines of `b`."""
    a, a_scales, a_format, b, b_scales, b_format, k, ends, bias = inputs
    check_by_weight("A", (a.shape[0], k), "B", (*b.shape[:2], k))
    backend, out = _backends.select("grouped_matmul", a.device), _empty_rows(out_dtype, *inputs)
    scaling = None if a_format is None else FORMATS[a_format].scaling
    if not out.numel():
        return out
    if scaling == "line":
        backend.grouped_mm(out, a, b.mT, a_scales[:, 0], b_scales[..., 0], ends, bias)
    elif scaling == "block":
        backend.grouped_mm(out, a, b.mT, a_scales, b_scales.mT, ends, bias)
    elif scaling is None and a.dtype != torch.float32:
        backend.grouped_mm(out, a, b.mT, None, None, ends, bias)
    else:
        if scaling is not None:
            b, b_scales = b.flatten(0, 1), b_scales.flatten(0, 1)
        sides = _operand(1, a, a_scales, a_format), _operand(1, b, b_scales, b_format)
        backend.grouped_matmul(out, *sides, k, ends, bias)
    return out


def _empty_gradient(out_dtype: torch.dtype, *inputs: Any) -> Tensor:
    a, b, ends = inputs[0], inputs[3], inputs[-1]
    count = 1 if ends is None else ends.shape[0]
    return a.new_empty((count, a.shape[0], b.shape[0]), dtype=out_dtype)


@op(f"_grouped_gradient(ScalarType out_dtype, {_GRADIENT}) -> Tensor", fake=_empty_gradient)
def grouped_gradient(out_dtype: torch.dtype, *inputs: Any) -> Tensor:
    """[G, M, N] from the M lines of `a` and the N of `b`. Without `ends` there is one group."""
    _check_sums(*inputs)
    out = _empty_gradient(out_dtype, *inputs)
    _sum_groups(out, False, *inputs)
    return out


@op(f"_grouped_gradient_add(Tensor! out, {_GRADIENT}) -> ()")
def grouped_gradient_add(out: Tensor, *inputs: Any) -> None:
    _check_sums(*inputs)
    checks.dtype("out", out, checks.FLOATS)
    outputs.check_writable({"out": out}, A=inputs[0], B=inputs[3], group_split=inputs[-1])
    _sum_groups(out, True, *inputs)


def check_over_tokens(tokens: int, groups: int, m: int, n: int) -> None:
    """The limits of each group's `A.T @ B`, for A [tokens, m] and B [tokens, n]."""
    limits.matrix("A", (tokens, m))
    limits.matrix("B", (tokens, n))
    limits.stack("The product of A and B", (groups, m, n))


def _check_sums(*inputs: Any) -> None:
    a, b, (tokens, ends) = inputs[0], inputs[3], inputs[6:]
    check_over_tokens(tokens, 1 if ends is None else ends.shape[0], a.shape[0], b.shape[0])


def _sum_groups(out: Tensor, accumulate: bool, *inputs: Any) -> None:
    backend, (tokens, ends) = _backends.select("grouped_gradient", out.device), inputs[6:]
    if tokens and out.numel():
        a, b = (_operand(len(out), *inputs[first : first + 3]) for first in (0, 3))
        backend.grouped_gradient(out, a, b, tokens, ends, accumulate)
    elif not accumulate:
        out.zero_()


def _operand(groups: int, data: Tensor, scales: Tensor | None, name: str | None) -> Operand:
    if name is None or scales is None:
        return Operand(data, str(data.dtype).removeprefix("torch."))
    format = FORMATS[name]
    if format.scaling == "tensor":
        return Operand(data, format.element, scales.view(1, 1).expand(len(data), groups), "line")
    return Operand(data, format.element, scales, format.scaling)
