"""The epilogue that every GEMM ends in, as `_core.epilogue.Epilogue` gives its formula."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.triton.formats.encode import cast_to_fp8, encode
from qgemm._backends.triton.gemm.activations import activate
from qgemm._backends.triton.runtime.traits import Traits
from qgemm._core.epilogue import Epilogue
from qgemm._core.formats import E4M3, E5M2
from qgemm._core.operand import Operand

# The vectors that `epilogue` takes, in order. No kernel is specialised on them.
VECTORS = ["a_scales", "b_scales", "bias", "column_sums", "zero_points", "row_bias"]
VECTOR_STRIDES = [f"{name}_stride" for name in VECTORS]


def row_scales(operand: Operand) -> Tensor | None:
    """Block scales are the mainloop's."""
    return (
        operand.scales if operand.format.granularity in ("row", "tensor") else operand.global_scale
    )


def epilogue_inputs(a: Operand, b: Operand, given: Epilogue, batch: bool = False) -> list[Any]:
    """What the dense kernels take from `a_scales` to `out_scale`. A `batch` has more strides."""
    vectors = (
        *(row_scales(a), row_scales(b)),
        *(given.bias, given.column_sums, a.zero_points, given.row_bias),
    )
    inputs = [x for each in vectors for x in stacked(each)] if batch else with_strides(*vectors)
    residual = given.residual
    inputs += (None,) * (3 + batch) if residual is None else (residual, *residual.stride())
    inputs.append(given.out_scale)
    return inputs


def storable(out: Tensor, device: Traits) -> tuple[Tensor, int]:
    """`out` as `store_tile` takes it, and its FRACTION_BITS."""
    if out.itemsize > 1:
        return out, 0
    fraction_bits = (E4M3 if out.dtype == E4M3.dtype else E5M2).fraction_bits
    return out if device.fp8 and device.fp8_casts else out.view(torch.int8), fraction_bits


def with_strides(*vectors: Tensor | None) -> list[Any]:
    """Each vector and its stride, which is 0 if one element serves every index."""
    arguments: list[Any] = []
    for vector in vectors:
        if vector is None:
            arguments += (None, None)
        else:
            arguments += (vector, 0 if vector.numel() == 1 else vector.stride(0))
    return arguments


def stacked(vectors: Tensor | None) -> tuple[Any, ...]:
    """[E, N] and its strides, or one element that serves every group and channel."""
    if vectors is None:
        return None, None, None
    return (vectors, 0, 0) if vectors.numel() == 1 else (vectors, *vectors.stride())


@triton.jit
def _vector(
    vector: tl.tensor, stride: tl.tensor, indices: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if stride is not None:
        vector = tl.load(vector + indices * stride, mask=inside, other=0)
    return vector


@triton.jit
def epilogue(
    accumulators: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    in_rows: tl.tensor,
    in_columns: tl.tensor,
    a_scales: tl.tensor = None,
    a_scales_stride: tl.tensor = None,
    b_scales: tl.tensor = None,
    b_scales_stride: tl.tensor = None,
    bias: tl.tensor = None,
    bias_stride: tl.tensor = None,
    column_sums: tl.tensor = None,
    column_sums_stride: tl.tensor = None,
    zero_points: tl.tensor = None,
    zero_points_stride: tl.tensor = None,
    row_bias: tl.tensor = None,
    row_bias_stride: tl.tensor = None,
    residual: tl.tensor = None,
    residual_down: tl.tensor = None,
    residual_right: tl.tensor = None,
    alpha: tl.tensor = None,
    beta: tl.tensor = None,
    ACTIVATION: tl.constexpr = None,
    GATED: tl.constexpr = False,
    HEADROOM: tl.constexpr = 1.0,
    INTEGERS: tl.constexpr = False,
) -> tl.tensor:
    """The float32 results of a tile, whose int64 `rows` and `columns` have the masks `in_`.

    A vector without a stride is already loaded. The residual is the same along an axis that has no
    stride. If GATED, the columns are gate and up channels in turn, and each pair gives one result.
    INTEGERS, which have nothing but zero points, stay in int32.
    """
    if column_sums is not None:
        correction = _vector(column_sums, column_sums_stride, columns, in_columns)[None, :]
        if zero_points is not None:
            correction *= _vector(zero_points, zero_points_stride, rows, in_rows)[:, None]
        accumulators -= correction
    values = accumulators if INTEGERS else accumulators.to(tl.float32)
    if b_scales is not None:
        values *= _vector(b_scales, b_scales_stride, columns, in_columns)[None, :]
    if a_scales is not None:
        values *= _vector(a_scales, a_scales_stride, rows, in_rows)[:, None]
    if HEADROOM != 1.0:  # of the decoders
        values *= HEADROOM
    if alpha is not None:
        values *= alpha
    if bias is not None:
        values += _vector(bias, bias_stride, columns, in_columns).to(tl.float32)[None, :]
    if row_bias is not None:
        values += _vector(row_bias, row_bias_stride, rows, in_rows).to(tl.float32)[:, None]
    if GATED:
        gate, up = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        values = activate(gate, up, ACTIVATION)
    else:
        values = activate(values, None, ACTIVATION)
    if residual is not None:
        offsets = tl.zeros((1, 1), tl.int64)
        wanted = tl.zeros((1, 1), tl.float32) != (1.0 if beta is None else beta)
        if residual_down is not None:
            offsets, wanted = offsets + rows[:, None] * residual_down, wanted & in_rows[:, None]
        if residual_right is not None:
            offsets = offsets + columns[None, :] * residual_right
            wanted = wanted & in_columns[None, :]
        addend = tl.load(residual + offsets, mask=wanted, other=0.0).to(tl.float32)
        values += addend if beta is None else addend * beta
    return values


@triton.jit
def store_tile(
    values: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    in_rows: tl.tensor,
    in_columns: tl.tensor,
    out: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    out_scale: tl.tensor = None,
    FRACTION_BITS: tl.constexpr = 0,
) -> None:
    """A matrix's `down` and `right` are its strides to the next row and the next column.

    With `out_scale` it is FP8 with so many FRACTION_BITS, or its bytes where casts are missing.
    """
    if out_scale is not None:
        LARGEST: tl.constexpr = 448.0 if FRACTION_BITS == 3 else 57344.0
        values = tl.div_rn(values, tl.load(out_scale))
        if out.dtype.element_ty == tl.int8:
            values = encode(values, 0.0, -LARGEST, LARGEST, FRACTION_BITS)
        else:
            values = cast_to_fp8(values, LARGEST, FRACTION_BITS)
            values = values.to(out.dtype.element_ty, bitcast=True)
    addresses = out + rows[:, None] * out_down + columns[None, :] * out_right
    inside = in_rows[:, None] & in_columns[None, :]
    tl.store(addresses, values.to(out.dtype.element_ty), mask=inside)
