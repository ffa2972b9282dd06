"""The private ops under `qgemm.matmul`. Each side comes as the fields of a `QuantizedTensor`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._backends.encodings import Operand
from qgemm._backends.protocol import BLOCK
from qgemm._ops import checks, epilogue, formats, limits, outputs
from qgemm._ops.library import op
from qgemm._ops.scaled_mm import scaled_mm_out

_SIDE = "Tensor {0}, Tensor? {0}_scales, str? {0}_format, int? {0}_axis, SymInt[] {0}_shape, "
_INPUTS = "".join(f"{_SIDE}int[]? {{0}}_block, ".format(name) for name in "ab") + "Tensor? bias"
_PLAIN = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
_FP8 = {"e4m3", "e5m2"}


class Side(NamedTuple):
    """A plain tensor has only `data` and `shape`."""

    data: Tensor
    scales: Tensor | None
    format: str | None
    axis: int | None
    shape: Sequence[int]
    block: Sequence[int] | None


def _sides(inputs: tuple[Any, ...]) -> tuple[Side, Side, Tensor | None]:
    count = len(Side._fields)
    return Side(*inputs[:count]), Side(*inputs[count:-1]), inputs[-1]


def _empty_result(out_dtype: torch.dtype, *inputs: Any) -> Tensor:
    a, b, _ = _sides(inputs)
    return a.data.new_empty((*a.shape[:-1], *b.shape[-1:]), dtype=out_dtype)


@op(f"_matmul(ScalarType out_dtype, {_INPUTS}) -> Tensor", fake=_empty_result)
def matmul(out_dtype: torch.dtype, *inputs: Any) -> Tensor:
    checks.one_of("out_dtype", out_dtype, checks.FLOATS)
    a, b, k, bias = _canonical(*_sides(inputs))
    out = _empty_result(out_dtype, *inputs)
    _run(out.view(len(a.data), len(b.data)), a, b, k, bias, accumulate=False)
    return out


@op(f"_matmul_out(Tensor! out, bool accumulate, {_INPUTS}) -> ()")
def matmul_out(out: Tensor, accumulate: bool, *inputs: Any) -> None:
    left, right, given_bias = _sides(inputs)
    a, b, k, bias = _canonical(left, right, given_bias)
    checks.dtype("out", out, checks.FLOATS)
    shape = (*left.shape[:-1], right.shape[1])
    if out.shape != shape:
        raise checks.bad_shape("out", out, f"shape {shape}, that of the product")
    scales = {"a.scales": left.scales, "b.scales": right.scales}
    outputs.check_writable({"out": out}, a=left.data, b=right.data, bias=given_bias, **scales)
    with outputs.as_matrix(out, shape[-1]) as matrix:
        _run(matrix, a, b, k, bias, accumulate)


def _run(
    out: Tensor, a: Operand, b: Operand, k: int, bias: Tensor | None, accumulate: bool
) -> None:
    if not accumulate and out.numel() and a.scales is not None and b.scales is not None:
        elements = {a.element, b.element}
        by_line = a.scaling == b.scaling == "line" and (elements <= _FP8 or elements == {"int8"})
        if by_line or (a.scaling == b.scaling == "block" and b.sharing == BLOCK):
            operands = a.data, b.data.t(), a.scales, b.scales.t()
            scaled_mm_out(out, *operands, bias, None, None, None, False)
            return
    backend = _backends.select("matmul", out.device)
    if out.numel():
        backend.matmul(out, a, b, k, bias, accumulate)


def _canonical(a: Side, b: Side, bias: Tensor | None) -> tuple[Operand, Operand, int, Any]:
    """Check the inputs, and return the two operands, K and the bias as backends take them."""
    if not a.shape:
        raise ValueError("a has shape (). It must have rank 1 or more: (..., K).")
    k = a.shape[-1]
    if len(b.shape) != 2 or b.shape[0] != k:
        raise ValueError(
            f"b has shape {tuple(b.shape)}. For a of shape {tuple(a.shape)} it must have shape "
            f"({k}, N)."
        )
    limits.product("a", a.shape, "b", b.shape)
    if a.format == b.format == "int8":
        limits.int8_sum("a", k)
    left, right = _operand("a", a, len(a.shape) - 1), _operand("b", b, 0)
    return left, right, k, epilogue.bias_vector(bias, b.shape[1])


def _operand(name: str, side: Side, k_axis: int) -> Operand:
    def as_lines(tensor: Tensor) -> Tensor:
        moved = tensor.movedim(k_axis, -1)
        return moved.reshape(moved.shape[:-1].numel(), moved.shape[-1])

    if side.format is None or side.scales is None:
        checks.dtype(name, side.data, tuple(_PLAIN), f", unless {name} is a QuantizedTensor")
        return Operand(as_lines(side.data), _PLAIN[side.data.dtype])

    formats.check_parts(f"{name}.", side.data, side.scales, side.format, *side[3:])
    format, rank = formats.FORMATS[side.format], len(side.shape)
    square = side.block is not None and side.block[0] > 1
    # One scale for the tensor, or for a square, is shared along K whichever axis was named.
    either_way = square or format.scaling == "tensor"
    if side.axis is not None and side.axis % rank != k_axis and not either_way:
        raise ValueError(
            f"{name} is quantized along axis {side.axis}. It must be quantized along K, which is "
            f"its axis {'-1' if name == 'a' else '0'}."
        )
    data = as_lines(side.data)
    if format.scaling == "mx":
        return Operand(data, format.element, as_lines(side.scales.view(torch.uint8)), "mx")
    scales = epilogue.float32(side.scales)
    if side.axis is None or format.scaling == "tensor":
        return Operand(data, format.element, scales.reshape(1, 1).expand(len(data), 1), "line")
    if square and name == "a":  # squares restart in each matrix of a stack, so rows get their own
        scales, square = scales.repeat_interleave(BLOCK, -2)[..., : side.shape[-2], :], False
    return Operand(data, format.element, as_lines(scales), format.scaling, BLOCK if square else 1)
