"""Every GEMM, as float32 matrix multiplications: one for each group, and for each strip of it.

Accumulators are float32 or exact throughout, so `fast_accum` changes nothing.
"""

import torch
from torch import Tensor

from qgemm._backends.reference import groups
from qgemm._core import invariance, trace
from qgemm._core.epilogue import ACTIVATIONS, Epilogue
from qgemm._core.groups import block_length
from qgemm._core.operand import Operand
from qgemm._core.problems import Gemm, is_w8a8
from qgemm._core.sizes import strips

# This many INT8 terms sum to at most 2^24, so float32 holds every partial sum exactly.
_EXACT_INT8_TERMS = 1024
_LEAST_POWER = -48  # under it, no sum of codes times floats can overflow


def gemm(problem: Gemm) -> None:
    out, a, b, epilogue, layout, _ = problem
    trace.kernel("torch.mm in float32, then the epilogue")
    if layout.kind == "dense":
        _dense(out, a, b, epilogue)
    elif layout.kind == "along_k":
        _along_k(problem)
    elif layout.kind in ("batched", "masked"):
        _each_matrix(problem)
    else:
        _along_m(problem)


def _each_matrix(problem: Gemm) -> None:
    out, a, b, epilogue, layout, _ = problem
    count, m, _ = out.shape
    for index, size in enumerate(
        [m] * count if layout.counts is None else groups.counts(layout, m)
    ):
        if size:
            rows = slice(0, size)
            operands = a.matrix(index).rows(rows), b.matrix(index)
            _dense(out[index, rows], *operands, epilogue.matrix(index))


def _along_m(problem: Gemm) -> None:
    out, _, _, epilogue, layout, _ = problem
    assert layout.offsets is not None
    if layout.problem_sizes is None:
        spans = groups.spans(layout, len(out))
        out[spans[-1].stop :] = 0
    else:
        spans = groups.sized_spans(layout.offsets, layout.problem_sizes, *out.shape)
    # Every group is checked before any is written.
    found = {e: _views(problem, e, rows) for e, rows in enumerate(spans) if rows.start != rows.stop}
    for group, views in found.items():
        _dense(*views, epilogue.matrix(group))


def _views(problem: Gemm, group: int, rows: slice) -> tuple[Tensor, Operand, Operand]:
    out, a, b = problem.out[rows], problem.a.rows(rows), problem.b.matrix(group)
    if problem.groups.strides is None:
        return out, a, b
    (m, n), (of_a, of_b, of_out) = out.shape, (int(each[group]) for each in problem.groups.strides)
    tokens = groups.strided(problem.a.data, rows.start, m, of_a, f"a_strides[{group}]")
    weight = groups.strided(problem.b.data, group * n, n, of_b, f"b_strides[{group}]")
    out = groups.strided(problem.out, rows.start, m, of_out, f"c_strides[{group}]", written=True)
    return out, a._replace(data=tokens), b._replace(data=weight)


def _along_k(problem: Gemm) -> None:
    out, a, b, epilogue, layout, _ = problem
    spans = [None] if layout.offsets is None else groups.spans(layout, a.k)
    for group, span in enumerate(spans):
        if span is None or span.start != span.stop:
            pair = _group(a, group, span), _group(b, group, span)
            _dense(out[group], *pair, epilogue.matrix(group))
        elif epilogue.residual is None:
            out[group] = 0


def _group(operand: Operand, group: int, span: slice | None) -> Operand:
    format, data, scales = operand[:3]
    if span is None:
        return operand
    if scales is not None:
        length = block_length(format)
        span = groups.padded(span, group, length)
        if format.block is not None:
            scales = scales[:, span.start // length : span.stop // length]
        elif format.granularity == "row":
            scales = scales[:, group]
    data = data[:, format.width(span.start) : format.width(span.stop)]
    return Operand(format, data, scales, span.stop - span.start)


def _dense(out: Tensor, a: Operand, b: Operand, epilogue: Epilogue) -> None:
    (m, n), k = out.shape, a.k
    as_codes = is_w8a8(a.format, b.format)
    for columns in strips(n, k, b.format.block_rows):
        b_strip, right = _multiplicand(b.rows(columns), as_codes)
        for rows in strips(m, max(right.shape), a.format.block_rows):
            a_strip, left = _multiplicand(a.rows(rows), as_codes)
            total = _accumulators(a_strip, left, b_strip, right)
            if epilogue.column_sums is not None:
                zero_points = 1 if a_strip.zero_points is None else a_strip.zero_points[:, None]
                total -= zero_points * epilogue.column_sums[columns]
            if out.is_floating_point():
                total = _finish(total, a_strip, b_strip, epilogue, rows, columns)
            if epilogue.out_scale is not None:
                largest = torch.finfo(out.dtype).max
                total = (total / epilogue.out_scale).clamp(-largest, largest)
            out[rows, columns] = total


def _multiplicand(operand: Operand, as_codes: bool) -> tuple[Operand, Tensor]:
    """The operand with the scales that are left to apply, and its float32 codes or values."""
    if not (as_codes or _scaled_last(operand, False)):
        return operand, operand.dequantize()
    codes = operand.format.element.decode(operand.codes(), operand.k)
    if as_codes or operand.scales is None:
        return operand, codes
    # A small scale's power of two joins the codes, so that no sum overflows before it applies.
    scales = operand.scales.float()
    power = (scales.frexp().exponent - 1).clamp(_LEAST_POWER, 0).float().exp2()
    return operand._replace(scales=scales / power), codes * power[:, None]


def _scaled_last(operand: Operand, as_codes: bool) -> bool:
    """Whether the epilogue applies its scales. It corrects for zero points only in W8A8."""
    return operand.format.block is None and (as_codes or operand.zero_points is None)


def _accumulators(a: Operand, left: Tensor, b: Operand, right: Tensor) -> Tensor:
    def mm(start: int, length: int) -> Tensor:
        inner = slice(start, start + length)

        def multiply(rows: Tensor) -> Tensor:
            # Autocast leaves a call with `out` alone; it would round this one to 16 bits.
            return torch.mm(rows, right[:, inner].t(), out=rows.new_empty(len(rows), len(right)))

        return invariance.by_token(multiply, left[:, inner])

    shape, as_codes = (len(left), len(right)), is_w8a8(a.format, b.format)
    if as_codes and a.format.block is not None:
        assert a.scales is not None and b.scales is not None
        total, step = left.new_zeros(shape), a.format.block[1]
        b_scales = b.scales.repeat_interleave(b.format.block_rows, 0)[: len(right)]
        for block, start in enumerate(range(0, a.k, step)):
            total += mm(start, step).mul_(a.scales[:, block, None] * b_scales[:, block])
    elif as_codes and a.format.element.is_integer:
        total = left.new_zeros(shape, dtype=torch.int32)
        for start in range(0, a.k, _EXACT_INT8_TERMS):
            total += mm(start, _EXACT_INT8_TERMS).int()
    else:
        total = mm(0, a.k)
    return total


def _finish(
    total: Tensor, a: Operand, b: Operand, epilogue: Epilogue, rows: slice, columns: slice
) -> Tensor:
    values, as_codes = total.float(), is_w8a8(a.format, b.format)
    if b.scales is not None and _scaled_last(b, as_codes):
        values *= b.scales
    if a.scales is not None and _scaled_last(a, as_codes):
        values *= a.scales[:, None]
    if epilogue.alpha != 1:
        values *= epilogue.alpha
    if epilogue.bias is not None:
        values += epilogue.bias[columns]
    if epilogue.row_bias is not None:
        values += epilogue.row_bias[rows, None]
    if epilogue.activation is not None:
        values = invariance.by_token(ACTIVATIONS[epilogue.activation].function, values)
    if epilogue.residual is not None and epilogue.beta != 0:
        values += epilogue.residual[rows, columns].float() * epilogue.beta
    return values
