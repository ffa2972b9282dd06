"""`grouped_mm`: a GEMM for each group of rows, which are sorted by group or masked."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks, limits
from qgemm._core.epilogue import NO_EPILOGUE, Epilogue
from qgemm._core.formats import BLOCK
from qgemm._core.groups import GroupLayout
from qgemm._core.operand import Operand
from qgemm._core.problems import Gemm
from qgemm._core.quantized import QuantizedTensor
from qgemm._core.sizes import ceil_div
from qgemm._ops import arguments, outputs
from qgemm._ops.arguments import BY_ROW, BY_ROW_BLOCK, BY_SQUARE_BLOCK
from qgemm._ops.autograd import NO_GRADIENT, Call, Gradient, Wanted
from qgemm._ops.decoded_gemm import dgrad
from qgemm._ops.gemm import sum_each_group, wgrad
from qgemm._ops.library import op
from qgemm._ops.prepacked import as_weight, weight_fields

# The last three are for a `b` that was a QuantizedTensor. Its other parts have K last.
_INPUTS = (
    "Tensor a, Tensor b, Tensor? a_scales, Tensor? b_scales, Tensor {}, Tensor? bias, "
    "Tensor? b_zero_points=None, Tensor? b_global_scale=None, str? b_format=None"
)
_INPUT_COUNT = _INPUTS.count(",") + 1
_NAMES = {
    sizes: ("a", "b", "a_scales", "b_scales", sizes, "bias", "b.zero_points", "b.global_scale")
    for sizes in ("offsets", "counts")
}
_Parts = tuple[Operand, Operand, Epilogue, GroupLayout]


def grouped_mm(
    a: Tensor,
    b: Tensor | QuantizedTensor,
    a_scales: Tensor | None = None,
    b_scales: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
    counts: Tensor | None = None,
    expected_rows: int | None = None,
) -> Tensor:
    """Multiply each group of rows of `a` by its own matrix of `b`.

    With `offsets`, rows in no group are zero. With 16-bit operands and no `out`, it then has
    gradients for `a`, `b` and `bias`.

    With `counts`, the groups are masked: `a`, `a_scales` and the result have the axis E first. Rows
    past a group's count are not written, so in a new result they are as `torch.empty` leaves them.

    Args:
        a: FP8 or INT8 codes, or bfloat16 or float16 values, [M, K], sorted by group.
        b: The same kind, [E, K, N]. `weights.mT` needs no copy. For 16-bit `a` it may also be a
            `QuantizedTensor` of any format, with None for the scales.
        a_scales: One element, [M] or [M, 1]; or [M, ceil(K/128)] for FP8 block scales. None for
            16-bit operands.
        b_scales: [E], [E, N] or [E, 1, N]; or [E, ceil(K/128), ceil(N/128)]; or None.
        offsets: int32 or int64, [E]: the row before which each group ends.
        bias: [E, N], of any float dtype.
        out_dtype: bfloat16, float16 or float32. `out`, if given, keeps its own dtype.
        out: Where to write the result, [M, N].
        counts: In place of `offsets`, int32 or int64, [E]: how many of its M rows each group has.
        expected_rows: A guess of the mean of `counts`, by which a tile is picked. It need not be
            right.
    """
    if (offsets is None) == (counts is None):
        given = "is None, and so is" if offsets is None else "is given, and so is"
        raise ValueError(f"offsets {given} counts. Exactly one of them must be a tensor.")
    sizes = offsets if counts is None else counts
    inputs: tuple[Any, ...] = a, b, a_scales, b_scales, sizes, bias
    refusal = None
    if isinstance(b, QuantizedTensor):
        scheme, shape, parts = as_weight("b", b.t(), b_scales, 3)
        checks.tensor("a", a)
        if a.shape[-1:] != shape[-1:]:  # the codes alone may not tell K
            rows = "M" if counts is None else "E, M"
            wanted = f"shape ({rows}, {shape[-1]}), for b of shape {tuple(b.shape)}"
            raise checks.bad_shape("a", a, wanted)
        codes, scales, *extras = weight_fields(scheme, parts)
        inputs = a, codes.mT, a_scales, scales, sizes, bias, *extras
        refusal = b._refusal
    if expected_rows is not None:
        _check_guess(expected_rows, counts)
        inputs = *inputs, *(None,) * (_INPUT_COUNT - len(inputs)), expected_rows
    if out is None:
        out = (_GROUPED_MM if counts is None else _MASKED_MM)(out_dtype, *inputs)
    else:
        (_GROUPED_MM_OUT if counts is None else _MASKED_MM_OUT)(out, *inputs)
    return out if refusal is None else out.add_(refusal)


def _check_guess(rows: object, counts: Tensor | None) -> None:
    if counts is None:
        raise ValueError("expected_rows is given. It must be None, unless counts is given too.")
    if not isinstance(rows, int | torch.SymInt):
        raise checks.bad_type("expected_rows", rows, "an int")
    if rows < 1:
        raise ValueError(f"expected_rows is {rows}. It must be at least 1.")


def _floats(call: Call) -> tuple[str, ...]:
    if call.b_format is not None:
        return "a", "bias"
    return ("a", "b", "bias") if call.a_scales is None else ()


def _backward(call: Call, grad: Tensor, wanted: Wanted) -> dict[str, Tensor]:
    a, b, offsets = call.a, call.b, call.offsets
    found = {"bias": sum_each_group(grad, offsets)} if "bias" in wanted else {}
    grad = grad.to(a.dtype)
    if "a" in wanted and call.b_format is not None:
        weights = _weights(
            a, b, call.b_scales, call.b_zero_points, call.b_global_scale, call.b_format
        )
        found["a"] = dgrad(grad, weights, offsets)
    elif "a" in wanted:
        found["a"] = _GROUPED_MM(a.dtype, grad, b.mT, None, None, offsets, None)
    if "b" in wanted:  # in the layout of `weights.mT`, the usual `b`
        columns = Operand.plain(grad.t()), Operand.plain(a.t())
        found["b"] = wgrad(*columns, a.shape[0], offsets, b.dtype).mT
    return found


def _empty_result(out_dtype: torch.dtype, a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty((*a.shape[:-1], *b.shape[-1:]), dtype=out_dtype)


def _allocate(by: str, out_dtype: torch.dtype, *inputs: Any) -> Tensor:
    checks.one_of("out_dtype", out_dtype, checks.FLOATS)
    shape, parts = _canonical(by, *inputs)
    out = inputs[0].new_empty(*shape, dtype=out_dtype)
    _run(out, parts)
    return out


def _write(by: str, out: Tensor, *inputs: Any) -> None:
    shape, parts = _canonical(by, *inputs)
    checks.dtype("out", out, checks.FLOATS)
    if out.shape != shape:
        raise checks.bad_shape("out", out, f"shape {shape}", a=inputs[0], b=inputs[1])
    outputs.check_writable({"out": out}, **dict(zip(_NAMES[by], inputs, strict=False)))
    _run(out, parts)


def _define(name: str, by: str, gradient: Gradient) -> tuple[Any, Any]:
    """The op that allocates and the one that writes, for groups that the argument `by` gives."""
    inputs = _INPUTS.format(by) + (", SymInt expected_rows=0" if by == "counts" else "")
    schema = f"{name}(ScalarType out_dtype, {inputs}) -> Tensor"
    op(schema, fake=_empty_result, gradient=gradient)(partial(_allocate, by))
    op(f"{name}_out(Tensor! out, {inputs}) -> ()")(partial(_write, by))
    return getattr(torch.ops.qgemm, name).default, getattr(torch.ops.qgemm, f"{name}_out").default


_GROUPED_MM, _GROUPED_MM_OUT = _define("_grouped_mm", "offsets", Gradient(_floats, _backward))
_MASKED_MM, _MASKED_MM_OUT = _define("_masked_mm", "counts", NO_GRADIENT)


def _run(out: Tensor, parts: _Parts) -> None:
    dispatcher = _backends.select("grouped_mm", out.device)
    if not parts[1].data.shape[0]:
        out.zero_()
    elif out.numel():
        dispatcher.run(Gemm(out, *parts, True))


def _canonical(
    by: str,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor | None,
    b_scales: Tensor | None,
    sizes: Tensor,
    bias: Tensor | None,
    zero_points: Tensor | None = None,
    global_scale: Tensor | None = None,
    key: str | None = None,
    expected_rows: int = 0,
) -> tuple[tuple[int, ...], _Parts]:
    """Check the inputs, and return the shape of the result and the parts of the problem."""
    if quantized := key is not None:
        checks.dtype("a", a, checks.HALVES, ", as b is a QuantizedTensor")
    else:
        checks.dtype("a", a, checks.OPERANDS)
        checks.dtype("b", b, checks.kind_of(a), ", to match a")
    masked = by == "counts"
    if len(a_shape := a.shape) != 2 + masked:
        wanted = "rank 3 when counts is given: (E, M, K)" if masked else "rank 2: (M, K)"
        raise checks.bad_shape("a", a, wanted)
    m, k = limits.matrix("a", a_shape)
    count, rows, n = arguments.stack_sizes("b", b, "(E, K, N)")
    if masked and len(a) != count:
        raise checks.bad_shape("a", a, f"shape ({count}, M, K): a matrix for each group", b=b)
    if rows != k and not quantized:
        raise checks.bad_shape("b", b, f"shape (E, {k}, N)", a=a)
    limits.result("a", m, "b", n)
    if (dtype := a.dtype) == torch.int8:
        limits.int8_sum("a", k)
    checks.dtype(by, sizes, checks.INDICES)
    if sizes.shape != (count,):
        each = "count of rows" if masked else "end"
        raise checks.bad_shape(by, sizes, f"shape ({count},): each group's {each}", b=b)
    shape = (*a_shape[:2], n) if masked else (m, n)
    groups = (
        GroupLayout("masked", counts=sizes, expected_rows=expected_rows)
        if masked
        else GroupLayout("offsets", sizes)
    )
    a_scales = arguments.code_scales("a_scales", a_scales, "a", dtype)
    epilogue = (
        NO_EPILOGUE if bias is None else Epilogue(arguments.group_bias("bias", bias, count, n))
    )
    if quantized:
        weights = _weights(a, b, b_scales, zero_points, global_scale, key)
        return shape, (Operand.plain(a), weights, epilogue, groups)
    b_scales = arguments.code_scales("b_scales", b_scales, "b", b.dtype)
    blocks = False
    if a_scales is not None and b_scales is not None:
        a_scales, b_scales, blocks = _canonical_scales(a, b, a_scales, b_scales, shape, count)
    a_formats, b_formats = (BY_ROW_BLOCK, BY_SQUARE_BLOCK) if blocks else (BY_ROW, BY_ROW)
    left = Operand(a_formats[dtype], a, a_scales, k)
    right = Operand(b_formats[b.dtype], b.mT, b_scales, k)
    return shape, (left, right, epilogue, groups)


def _weights(a: Tensor, codes: Tensor, *fields: Any) -> Operand:
    *tensors, key = fields
    shape = codes.shape[0], codes.shape[2], a.shape[-1]
    return arguments.stored_weight("b", key, shape, codes.mT, *tensors)


def _canonical_scales(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, shape: tuple[int, ...], count: int
) -> tuple[Tensor, Tensor, bool]:
    """The scales, and whether they are blocks'. Shapes that fit either way mean the same."""
    rows, n = shape[:-1], shape[-1]
    if len(rows) == 1:
        a_vector = arguments.row_scales(a_scales, rows[0])
    else:
        each = a_scales.view(1).expand(count) if a_scales.numel() == 1 else a_scales
        a_vector = arguments.channel_scales(each, *rows)
    b_vector = arguments.channel_scales(b_scales, count, n)
    if a_vector is not None and b_vector is not None:
        return a_vector, b_vector, False

    blocks = ceil_div(a.shape[-1], BLOCK)
    a_shape, b_shape = (*rows, blocks), (count, blocks, ceil_div(n, BLOCK))
    a_blocks, b_blocks = a_scales.shape == a_shape, b_scales.shape == b_shape
    if a_blocks and b_blocks:
        checks.dtype("a", a, checks.FP8, " when a_scales and b_scales are block scales")
        return a_scales, b_scales.mT, True

    if a_vector is None and not a_blocks:
        wanted = f"one element, shape {(*rows, 1)} for per-token scales, or shape {a_shape}"
        raise checks.bad_shape("a_scales", a_scales, f"{wanted} for FP8 block scales", a=a)
    if b_vector is None and not b_blocks:
        wanted = (
            f"shape ({count},), shape ({count}, {n}) for per-channel scales, or shape {b_shape}"
        )
        raise checks.bad_shape("b_scales", b_scales, f"{wanted} for FP8 block scales", b=b)
    raise checks.half_block_scaled(("a_scales", a_scales, a_shape), ("b_scales", b_scales, b_shape))
