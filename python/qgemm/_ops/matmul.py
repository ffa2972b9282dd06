"""`matmul`, in any pair of formats. Its ops take each operand as a `QuantizedTensor`'s fields."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks, limits
from qgemm._core.epilogue import Epilogue
from qgemm._core.formats import FORMATS, format_named
from qgemm._core.operand import Operand, for_each_row
from qgemm._core.problems import Gemm, is_w8a8
from qgemm._core.quantized import QuantizedTensor, check_parts
from qgemm._ops import arguments, outputs
from qgemm._ops.autograd import Call, Gradient, Wanted
from qgemm._ops.decoded_gemm import dgrad
from qgemm._ops.library import op

_FIELDS = (
    "Tensor {0}, Tensor? {0}_scales, str? {0}_format, int? {0}_axis, SymInt[] {0}_shape, "
    "int[]? {0}_block, Tensor? {0}_zero_points, Tensor? {0}_global_scale"
)
_INPUTS = f"{_FIELDS.format('a')}, {_FIELDS.format('b')}, Tensor? bias"


class Fields(NamedTuple):
    """A plain tensor has only `data` and `shape`."""

    data: Tensor
    scales: Tensor | None
    format: str | None
    axis: int | None
    shape: Sequence[int]
    block: Sequence[int] | None
    zero_points: Tensor | None = None
    global_scale: Tensor | None = None


def matmul(
    a: Tensor | QuantizedTensor,
    b: Tensor | QuantizedTensor,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """Compute `a @ b + bias` of the dequantized values, summed in float32 and rounded once.

    Without `out`, it has gradients for `bias` and for an operand that is a plain tensor.

    Args:
        a: [..., K], quantized along K in any format, or a bfloat16 or float16 tensor.
        b: [K, N], likewise. Column-major (`weight.t()`) needs no copy.
        out_dtype: bfloat16, float16 or float32. `out`, if given, keeps its own dtype.
        bias: [N], of any float dtype.
        out: Where to write the result, [..., N].
        accumulate: Add to what `out` holds, before the rounding.
    """
    inputs = (*fields("a", a), *fields("b", b), bias)
    if out is not None:
        _MATMUL_OUT(out, accumulate, *inputs)
    elif accumulate:
        raise ValueError("accumulate is True, but out is None. It must be the tensor to add to.")
    else:
        out = _MATMUL(out_dtype, *inputs)
    for given in (a, b):
        if isinstance(given, QuantizedTensor) and given._refusal is not None:
            out.add_(given._refusal)
    return out


def fields(name: str, given: Tensor | QuantizedTensor) -> Fields:
    if isinstance(given, Tensor):
        return Fields(given, None, None, None, given.shape, None)
    if not isinstance(given, QuantizedTensor):
        raise checks.bad_type(name, given, "a tensor or a QuantizedTensor")
    rest = given.shape, given.block, given.zero_points, given.global_scale
    return Fields(given.data, given.scales, given.format, given.axis, *rest)


def _split(inputs: tuple[Any, ...]) -> tuple[Fields, Fields, Tensor | None]:
    count = len(Fields._fields)
    return Fields(*inputs[:count]), Fields(*inputs[count:-1]), inputs[-1]


def _empty_result(out_dtype: torch.dtype, *inputs: Any) -> Tensor:
    a, b, _ = _split(inputs)
    return a.data.new_empty((*a.shape[:-1], *b.shape[-1:]), dtype=out_dtype)


def _floats(call: Call) -> list[str]:
    return ["bias", *(name for name in "ab" if getattr(call, f"{name}_format") is None)]


def _unread(call: Call, wanted: Wanted) -> list[str]:
    return ["bias", *(name for name, other in ("ab", "ba") if other not in wanted)]


def _backward(call: Call, grad: Tensor, wanted: Wanted) -> dict[str, Tensor]:
    def operand(name: str, k_axis: int) -> Operand:
        parts = (getattr(call, f"{name}_{field}") for field in Fields._fields[1:])
        return as_operand(name, Fields(getattr(call, name), *parts), k_axis)

    grad = grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1])
    found = {"bias": grad.sum(0, dtype=torch.float32)} if "bias" in wanted else {}
    if "a" in wanted:
        found["a"] = dgrad(grad, operand("b", 0))
    if "b" in wanted:
        found["b"] = dgrad(grad.t(), operand("a", -1)).t()
    return found


@op(
    f"_matmul(ScalarType out_dtype, {_INPUTS}) -> Tensor",
    fake=_empty_result,
    gradient=Gradient(_floats, _backward, _unread),
)
def _matmul(out_dtype: torch.dtype, *inputs: Any) -> Tensor:
    checks.one_of("out_dtype", out_dtype, checks.FLOATS)
    left, right, bias = _split(inputs)
    a, b, bias = _canonical(left, right, bias)
    m, n = a.data.shape[0], b.data.shape[0]
    out = a.data.new_empty(*left.shape[:-1], n, dtype=out_dtype)
    dispatcher = _backends.select("matmul", out.device)
    if m and n:
        dispatcher.run(Gemm(out if out.dim() == 2 else out.view(m, n), a, b, Epilogue(bias)))
    return out


@op(f"_matmul_out(Tensor! out, bool accumulate, {_INPUTS}) -> ()")
def _matmul_out(out: Tensor, accumulate: bool, *inputs: Any) -> None:
    left, right, given_bias = _split(inputs)
    a, b, bias = _canonical(left, right, given_bias)
    checks.dtype("out", out, checks.FLOATS)
    shape = (*left.shape[:-1], right.shape[1])
    if out.shape != shape:
        raise checks.bad_shape("out", out, f"shape {shape}, that of the result")
    scales = {
        f"{name}.{part}": getattr(each, part)
        for name, each in (("a", left), ("b", right))
        for part in ("scales", "zero_points", "global_scale")
    }
    outputs.check_writable({"out": out}, a=left.data, b=right.data, bias=given_bias, **scales)
    dispatcher = _backends.select("matmul", out.device)
    if out.numel():
        matrix = outputs.as_matrix(out, shape[-1])
        dispatcher.run(Gemm(matrix, a, b, Epilogue(bias, residual=matrix if accumulate else None)))
        outputs.write_back(out, matrix)


_MATMUL = torch.ops.qgemm._matmul.default
_MATMUL_OUT = torch.ops.qgemm._matmul_out.default


def _canonical(a: Fields, b: Fields, bias: Tensor | None) -> tuple[Operand, Operand, Tensor | None]:
    if not a.shape:
        raise ValueError("a has shape (). It must have rank 1 or more: (..., K).")
    k = a.shape[-1]
    if len(b.shape) != 2 or b.shape[0] != k:
        raise ValueError(
            f"b has shape {tuple(b.shape)}. For a of shape {tuple(a.shape)} it must have shape "
            f"({k}, N)."
        )
    limits.gemm("a", a.shape, "b", b.shape)
    left, right = as_operand("a", a, -1), as_operand("b", b, 0)
    if left.format.element.is_integer and is_w8a8(left.format, right.format):
        limits.int8_sum("a", k)
    return left, right, arguments.bias_vector(bias, b.shape[1])


def as_operand(name: str, given: Fields, k_axis: int) -> Operand:
    """The rows of A [..., K], whose `k_axis` is -1, or the columns of B [K, N], whose is 0."""

    def as_rows(tensor: Tensor) -> Tensor:
        if k_axis == 0:
            return tensor.t()
        if tensor.dim() == 2:
            return tensor
        return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])

    data, scales, format_name, axis, shape, block, zero_points, global_scale = given
    if format_name is None or scales is None:
        checks.dtype(name, data, checks.HALVES, f", unless {name} is a QuantizedTensor")
        return Operand.plain(as_rows(data))

    check_parts(f"{name}.", data, scales, format_name, *given[3:])
    format, k = format_named(format_name, block), shape[k_axis]
    scales = arguments.scale_values(format, scales, weight=k_axis == 0)
    if axis is None or format.granularity == "tensor":
        return Operand(format, as_rows(data), scales.view(1), k)
    # A square's scale is shared along K whichever axis was named.
    if (axis - k_axis) % len(shape) and format.block_rows == 1:
        raise ValueError(
            f"{name} is quantized along axis {axis}. It must be quantized along K, which is its "
            f"axis {k_axis}."
        )
    if format.block is None:
        zero_points = None if zero_points is None else zero_points.flatten()
        return Operand(format, as_rows(data), scales.flatten(), k, zero_points)
    if format.block_rows > 1 and k_axis:  # squares restart in each matrix of a stack
        scales = scales.repeat_interleave(format.block_rows, -2)[..., : shape[-2], :]
        format = FORMATS[format_name]
    zero_points = None if zero_points is None else as_rows(zero_points)
    if global_scale is not None:
        global_scale = for_each_row(global_scale, shape[:-1] if k_axis else shape[1:]).flatten()
    return Operand(format, as_rows(data), as_rows(scales), k, zero_points, None, global_scale)
