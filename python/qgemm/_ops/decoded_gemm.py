"""Floats times the values of an `Operand`, which is decoded a strip of rows at a time.

A gradient contracts a weight's rows, along which its scales change, so no GEMM of codes serves it.
"""

from typing import Any

import torch
from torch import Tensor

from qgemm._core.formats import BLOCK
from qgemm._core.operand import Operand
from qgemm._core.prepacked import EVERY_FORMAT, unpacked
from qgemm._core.sizes import strips
from qgemm._ops.arguments import WEIGHT
from qgemm._ops.gemm import gemm
from qgemm._ops.library import op

_COPIES = 2  # of a strip in float32, while it is decoded


def dgrad(grad: Tensor, b: Operand, offsets: Tensor | None = None) -> Tensor:
    """float32 [M, K] from `grad` [M, N] and the N rows of `b`, or with `offsets`, each group's."""
    return _DECODED_GEMM(grad, *_fields(b), offsets, False)


def decoded_gemm(a: Tensor, b: Operand, offsets: Tensor | None = None) -> Tensor:
    """float32 [M, N] from `a` [M, K]."""
    return _DECODED_GEMM(a, *_fields(b), offsets, True)


def _fields(b: Operand) -> tuple[Any, ...]:
    return b.data, b.scales, b.zero_points, b.global_scale, b.meta, b.format.key, b.k


def _empty_result(a: Tensor, b: Tensor, *inputs: Any) -> Tensor:
    *_, k, _, along_k = inputs
    return a.new_empty((a.shape[0], b.shape[-2] if along_k else k), dtype=torch.float32)


@op(
    f"_decoded_gemm(Tensor a, {WEIGHT.format('b')}, Tensor? meta, str format, SymInt k, "
    "Tensor? offsets, bool along_k) -> Tensor",
    fake=_empty_result,
)
def _decoded_gemm(a: Tensor, data: Tensor, *inputs: Any) -> Tensor:
    scales, zero_points, global_scale, meta, key, k, offsets, along_k = inputs
    b = Operand(EVERY_FORMAT[key], data, scales, k, zero_points, meta, global_scale)
    out = _empty_result(a, data, *inputs).zero_()

    def multiply(left: Tensor, right: Tensor) -> Tensor:
        if offsets is None:
            return torch.mm(left, right, out=left.new_empty(len(left), right.shape[1]))
        return gemm(Operand.plain(left), Operand.plain(right.mT), torch.float32, None, offsets)

    width = _COPIES * data.shape[:-2].numel() * k
    for rows in strips(data.shape[-2] if width and len(a) else 0, width, BLOCK):
        values = _strip(b, rows).dequantize(a.dtype)
        if along_k:
            out[:, rows] = multiply(a, values.mT)
        else:
            out += multiply(a[:, rows], values)
    return out


def _strip(b: Operand, rows: slice) -> Operand:
    if b.format.prepacked is None:
        return b.rows(rows)
    assert b.scales is not None and b.global_scale is not None
    parts: Any = {"data": b.data[..., rows, :], "scales": b.scales[..., rows, :]}
    return unpacked(b._replace(**parts, global_scale=b.global_scale[..., rows]))


_DECODED_GEMM = torch.ops.qgemm._decoded_gemm.default
