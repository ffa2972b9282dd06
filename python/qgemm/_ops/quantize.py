"""`quantize` and `quantize_dual`, and the quantizers of layers. Ops work along the last axis."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks, limits
from qgemm._core.formats import (
    FORMATS,
    HIFLOAT8,
    KEYED,
    SMALLEST_NORMAL,
    Format,
    ScaleRule,
    divide,
    format_named,
)
from qgemm._core.groups import GROUP_SPLIT, GroupLayout, padded_length
from qgemm._core.operand import Operand
from qgemm._core.problems import Quantize
from qgemm._core.quantized import QuantizedTensor, checked_block
from qgemm._core.sources import BACKWARDS, Gate, Gather
from qgemm._ops.autograd import marked, refusal, stored
from qgemm._ops.library import op

ROUNDINGS = ("up", "floor")

_OPTIONS = "int[]? block, str rounding, bool gradient=False"
_FOUR = "(Tensor, Tensor, Tensor, Tensor)"
_LARGE = 2**26  # elements, from which a kernel's time is several times that of launching Triton


def quantize(
    x: Tensor,
    format: str,
    *,
    axis: int | None = -1,
    block: tuple[int, int] | None = None,
    rounding: str = "up",
) -> QuantizedTensor:
    """Quantize `x`, with scales that follow the largest magnitude under each.

    Args:
        x: bfloat16, float16 or float32 values.
        format: "fp8", "fp8_e5m2", "int8", "fp8_block", "mxfp8_e4m3", "mxfp8_e5m2", "mxfp4",
            "hifloat8", "int4", "uint4" or "nvfp4".
        axis: The axis that scales are shared along, which a GEMM must contract. The codes
            are contiguous along it. None gives one scale for the whole tensor.
        block: For "fp8_block": (1, 128), the default, or (128, 128) over the last two axes.
            For "int4" and "uint4": (1, g), where g is 32, 64, 128, the default, or the whole row.
            "int8" may have such groups too, and "fp8" those of 32 and 64.
        rounding: "up" or "floor": how an MX format picks its powers of two. Under "floor" the
            largest values may saturate. It does not change float32 scales.
    """
    checks.tensor("x", x)
    block = checked_block(format, x.shape, axis, block)
    checks.one_of("rounding", rounding, ROUNDINGS)
    moved, known = axis not in (None, -1), format_named(format, block, axis is None)
    values = stored(x).movedim(axis, -1) if axis is not None and moved else stored(x)
    parts = _QUANTIZE(values, known.key, rounding)
    global_scale = parts.pop() if known.global_scale else None
    data, scales, *extra = (part.movedim(-1, axis) for part in parts) if moved else parts
    zero_points = extra[0] if extra else None
    quantized = QuantizedTensor._trusted(
        data, scales, format, axis, x.shape, block, zero_points, global_scale
    )
    refused = refusal("quantize", {"x": x})
    return quantized if refused is None else _refusing(quantized, refused)


def quantize_dual(
    x: Tensor, format: str, *, block: tuple[int, int] | None = None, rounding: str = "up"
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """`quantize(x, axis=-1)` and `quantize(x, axis=-2)`, in one pass where the format allows.

    Training needs both, since a GEMM and its gradient contract different axes of `x`.
    """
    checks.tensor("x", x)
    if x.dim() < 2:
        raise checks.bad_shape("x", x, "rank 2 or more")
    given, block = block, checked_block(format, x.shape, -1, block)
    checks.one_of("rounding", rounding, ROUNDINGS)
    if FORMATS[format].global_scale or (FORMATS[format].groups and block):  # formats of weights
        whole = block is not None and block[1] not in FORMATS[format].groups
        across = (1, x.shape[-2]) if whole else given
        return quantize(x, format, block=given), quantize(x, format, axis=-2, block=across)
    data, scales, other_data, other_scales = _QUANTIZE_DUAL(stored(x), format, block, rounding)
    rest = x.shape, block, None, None
    rows = QuantizedTensor._trusted(data, scales, format, -1, *rest)
    columns = QuantizedTensor._trusted(other_data.mT, other_scales.mT, format, -2, *rest)
    refused = refusal("quantize_dual", {"x": x})
    if refused is None:
        return rows, columns
    return _refusing(rows, refused), _refusing(columns, refused)


def _refusing(quantized: QuantizedTensor, refused: Tensor) -> QuantizedTensor:
    """It refuses a gradient, and so does one part that an op cannot do without."""
    part = "scales" if quantized.scales.is_floating_point() else "data"
    setattr(quantized, part, marked("quantize", getattr(quantized, part)))
    return quantized._refusing(refused)


def quantize_rows(x: Tensor, format: Format, rounding: str, gradient: bool) -> Operand:
    data, scales = _QUANTIZE(x, format.key, rounding, gradient)
    return Operand.from_grid(format, data, scales, x.shape[-1])


def quantize_both(
    x: Tensor,
    format: Format,
    rounding: str,
    gradient: bool,
    offsets: Tensor | None = None,
    hadamard: bool = False,
    picks: Tensor | None = None,
) -> tuple[Operand, Operand]:
    """The rows of `x`, and its columns. `offsets` puts those of `x[picks]` in groups along K."""
    if offsets is None:
        block = format.block if format.blocks else None
        parts = _QUANTIZE_DUAL(x, format.name, block, rounding, gradient)
    else:
        parts = _QUANTIZE_GROUPS(x, offsets, format.name, rounding, gradient, hadamard, picks)
    return _both(parts, format, x.shape[-1], offsets)


def quantize_gate(
    x: Tensor,
    gate: Gate,
    format: Format,
    rounding: str,
    offsets: Tensor,
    hadamard: bool,
    keep: bool = False,
) -> tuple[Operand, Operand, Tensor, Tensor]:
    """`quantize_both` of the gate's values. Then its `weights_grad`, and if asked, the values."""
    *parts, weights_grad, kept = _QUANTIZE_GATE(
        x,
        offsets,
        format.name,
        rounding,
        hadamard,
        gate.activation,
        gate.interleaved,
        gate.weights,
        gate.grad,
        keep,
    )
    return *_both(parts, format, _gate_width(x, gate.grad), offsets), weights_grad, kept


def _both(
    parts: Sequence[Tensor], format: Format, k: int, offsets: Tensor | None
) -> tuple[Operand, Operand]:
    tokens = parts[0].shape[-2]
    if offsets is not None:
        tokens = padded_length(format, tokens, offsets.shape[0])
    by_group = offsets is not None and format.granularity == "row"
    columns = (Operand if by_group else Operand.from_grid)(format, parts[2], parts[3], tokens)
    return Operand.from_grid(format, parts[0], parts[1], k), columns


def _rule(format: Format, gradient: bool) -> ScaleRule:
    return (gradient and format.gradient_rule) or format.rule


def _empty_parts(x: Tensor, format: Format, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """torch parses sizes faster one by one than as a tuple, which only a scalar needs."""
    data = x.new_empty(*format.data_shape(shape) or [()], dtype=format.dtype)
    return data, x.new_empty(*format.scale_shape(shape) or [()], dtype=format.scale_dtype)


def _column_major(scales: Tensor) -> Tensor:
    """Empty scales of this shape, with each block's side by side, as the GEMMs read them."""
    return scales.new_empty(scales.mT.shape).mT


def _stacked(format: Format, data: Tensor, scales: Tensor, shape: tuple[int, ...]) -> Operand:
    """The parts, as those of a stack of `shape`."""
    count, rows, k = shape
    if format.granularity == "tensor":
        scales = scales.view(1)
    elif format.block is None:
        scales = scales.view(count, rows)
    else:
        scales = scales.view(count, -1, scales.shape[-1])
    return Operand(format, data.view(count, rows, -1), scales, k)


def _empty_rows(x: Tensor, key: str, *_: Any) -> list[Tensor]:
    """The codes and scales, then the zero points or the global scale if the format has them."""
    format = KEYED[key]
    parts = list(_empty_parts(x, format, x.shape))
    if format.zero_points:
        parts.append(torch.empty_like(parts[1], dtype=format.zero_point_dtype))
    if format.global_scale:
        parts.append(x.new_empty(x.shape[0] if x.dim() == 3 else 1, dtype=torch.float32))
    return parts


@op(
    "_quantize(Tensor x, str format, str rounding, bool gradient=False) -> Tensor[]",
    fake=_empty_rows,
)
def _quantize(x: Tensor, key: str, rounding: str, gradient: bool = False) -> list[Tensor]:
    checks.dtype("x", x, checks.FLOATS)
    m, k = limits.matrix("x", x.shape) if x.dim() else (1, 1)
    dispatcher, format = _backends.select("quantize", x.device), KEYED[key]
    rule, parts = _rule(format, gradient), _empty_rows(x, key)
    data, scales, *extra = parts
    if not (m and k):
        scales.fill_(rule.least_scale)
        return [data, scales, *(each.fill_(format.global_scale) for each in extra)]
    if rows := _stack_rows(x, format, m):
        x = x.reshape(-1, rows, k)
        target = _stacked(format, data, scales, x.shape)
    else:
        shape = (-1,) if format.block is None else (-1, scales.shape[-1])
        zero_points = extra[0].view(shape) if format.zero_points else None
        factors = _global_scales(x, format, extra[0]) if format.global_scale else None
        x, codes = (x, data) if x.dim() == 2 else (x.reshape(m, k), data.view(m, -1))
        target = Operand(format, codes, scales.view(*shape), k, zero_points, None, factors)
    dispatcher.run(Quantize(x, target, rule, round_up=rounding == "up"))
    return parts


def _global_scales(x: Tensor, format: Format, out: Tensor) -> Tensor:
    """Writes each matrix's global scale to `out`, and returns that of each row."""
    out.copy_(global_scale_of(x.reshape(len(out), -1, x.shape[-1]), format))
    return out[:, None].expand(-1, x.shape[:-1].numel() // len(out)).flatten()


def global_scale_of(x: Tensor, format: Format) -> Tensor:
    """What gives each matrix's amax the largest scale. A row that is not finite has no say."""
    amax = torch.linalg.vector_norm(x, torch.inf, -1).float().nan_to_num(0, 0).amax(-1)
    largest = format.element.largest * format.scale_element.largest
    return divide(amax, largest).clamp(min=SMALLEST_NORMAL)


def _stack_rows(x: Tensor, format: Format, m: int) -> int:
    """The rows of each matrix, if `x` is quantized as a stack, or else 0."""
    if format.is_mx or format.element is HIFLOAT8:
        # A stack of transposed matrices cannot be viewed as one.
        return x.shape[-2] if x.dim() > 2 and x.stride(-2) == 1 != x.stride(-1) else m
    if not format.blocks or x.dim() < 2:
        return 0
    # Squares must not straddle two matrices, and a stack's kernel streams a large input faster.
    rows = x.shape[-2]
    return rows if (rows < m and rows % format.block_rows) or x.numel() >= _LARGE else 0


def _empty_dual(x: Tensor, name: str, block: list[int] | None, *_: Any) -> tuple[Tensor, ...]:
    format, (*stack, m, k) = format_named(name, block), x.shape
    data, scales = _empty_parts(x, format, x.shape)
    columns, column_scales = _empty_parts(x, format, (*stack, k, m))
    if block is not None and block[0] == 1:
        scales, column_scales = _column_major(scales), _column_major(column_scales)
    return data, scales, columns, column_scales


@op(f"_quantize_dual(Tensor x, str format, {_OPTIONS}) -> {_FOUR}", fake=_empty_dual)
def _quantize_dual(
    x: Tensor, name: str, block: list[int] | None, rounding: str, gradient: bool = False
) -> tuple[Tensor, ...]:
    """The codes and scales of `x`, then those of `x.mT`."""
    checks.dtype("x", x, checks.FLOATS)
    limits.stack("x", x.shape)
    dispatcher, format = _backends.select("quantize_dual", x.device), format_named(name, block)
    parts, rule = _empty_dual(x, name, block), _rule(format, gradient)
    if not x.numel():
        for scales in parts[1::2]:
            scales.fill_(rule.least_scale)
        return parts
    x = x.reshape(-1, *x.shape[-2:])
    count, m, k = x.shape
    rows = _stacked(format, parts[0], parts[1], (count, m, k))
    columns = _stacked(format, parts[2], parts[3], (count, k, m))
    dispatcher.run(Quantize(x, rows, rule, round_up=rounding == "up", columns=columns))
    return parts


def _empty_in_groups(
    x: Tensor, offsets: Tensor, name: str, tokens: int, k: int
) -> tuple[Tensor, ...]:
    count, format = offsets.shape[0], FORMATS[name]
    data, scales = _empty_parts(x, format, (tokens, k))
    columns, column_scales = _empty_parts(x, format, (k, padded_length(format, tokens, count)))
    if format.granularity == "row":
        column_scales = column_scales.new_empty(k, count)
    if not format.is_mx:
        scales, column_scales = _column_major(scales), _column_major(column_scales)
    return data, scales, columns, column_scales


def _empty_groups(
    x: Tensor,
    offsets: Tensor,
    name: str,
    rounding: str,
    gradient: bool,
    hadamard: bool,
    picks: Tensor | None = None,
) -> tuple[Tensor, ...]:
    return _empty_in_groups(x, offsets, name, (x if picks is None else picks).shape[0], x.shape[1])


@op(
    "_quantize_groups(Tensor x, Tensor offsets, str format, str rounding, bool gradient, "
    f"bool hadamard, Tensor? picks=None) -> {_FOUR}",
    fake=_empty_groups,
)
def _quantize_groups(
    x: Tensor,
    offsets: Tensor,
    name: str,
    rounding: str,
    gradient: bool,
    hadamard: bool,
    picks: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The codes and scales of `x` [T, K], then those of its columns, in groups along K."""
    tokens, k = limits.matrix("x", x.shape)
    if picks is None:
        return _in_groups(x, offsets, name, rounding, gradient, hadamard, (tokens, k), None)
    source = Gather(picks.contiguous())
    return _in_groups(x, offsets, name, rounding, gradient, hadamard, (len(picks), k), source)


def _gate_width(x: Tensor, grad: Tensor | None) -> int:
    return x.shape[1] // 2 if grad is None else x.shape[1]


def _empty_beside_gate(x: Tensor, grad: Tensor | None, keep: bool) -> tuple[Tensor, Tensor]:
    """The weights' gradient and the values. Each has no rows unless it is wanted."""
    weights_grad = x.new_zeros(0 if grad is None else x.shape[0], dtype=torch.float32)
    return weights_grad, x.new_empty(x.shape[0] if keep else 0, _gate_width(x, grad))


def _empty_gate(x: Tensor, offsets: Tensor, name: str, *rest: Any) -> tuple[Tensor, ...]:
    grad, keep = rest[-2:]
    parts = _empty_in_groups(x, offsets, name, x.shape[0], _gate_width(x, grad))
    return *parts, *_empty_beside_gate(x, grad, keep)


@op(
    "_quantize_gate(Tensor x, Tensor offsets, str format, str rounding, bool hadamard, "
    "str activation, bool interleaved, Tensor weights, Tensor? grad, bool keep) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=_empty_gate,
)
def _quantize_gate(
    x: Tensor,
    offsets: Tensor,
    name: str,
    rounding: str,
    hadamard: bool,
    activation: str,
    interleaved: bool,
    weights: Tensor,
    grad: Tensor | None,
    keep: bool,
) -> tuple[Tensor, ...]:
    """`_quantize_groups` of a `Gate`, and then its two outputs."""
    checks.one_of("activation", activation, tuple(BACKWARDS))
    shape = limits.matrix("x", x.shape)[0], _gate_width(x, grad)
    weights_grad, kept = _empty_beside_gate(x, grad, keep)
    source = Gate(activation, interleaved, weights.contiguous(), kept=kept if keep else None)
    if grad is not None:
        source = source._replace(grad=grad.contiguous(), weights_grad=weights_grad)
    parts = _in_groups(x, offsets, name, rounding, grad is not None, hadamard, shape, source)
    return *parts, weights_grad, kept


def _in_groups(
    x: Tensor,
    offsets: Tensor,
    name: str,
    rounding: str,
    gradient: bool,
    hadamard: bool,
    shape: tuple[int, int],
    source: Gather | Gate | None,
) -> tuple[Tensor, ...]:
    format, (tokens, k) = FORMATS[name], shape
    padded, rule = padded_length(format, tokens, len(offsets)), _rule(format, gradient)
    limits.matrix("x, with each group padded to whole blocks,", (padded, k))
    dispatcher = _backends.select("quantize_groups", x.device)
    parts = data, scales, column_data, column_scales = _empty_in_groups(x, offsets, name, *shape)
    if not (tokens and k):
        column_data.zero_()
        for each in (scales, column_scales):
            each.fill_(rule.least_scale)
        return parts
    rows = _stacked(format, data, scales, (1, tokens, k))
    shared = format.granularity == "tensor"
    columns = Operand(format, column_data[None], column_scales[0 if shared else None], padded)
    groups = GroupLayout("along_k", offsets, blame=GROUP_SPLIT)
    problem = Quantize(
        x[None], rows, rule, False, None, rounding == "up", columns, groups, hadamard
    )
    dispatcher.run(problem._replace(source=source))
    return parts


_QUANTIZE = torch.ops.qgemm._quantize.default
_QUANTIZE_DUAL = torch.ops.qgemm._quantize_dual.default
_QUANTIZE_GATE = torch.ops.qgemm._quantize_gate.default
_QUANTIZE_GROUPS = torch.ops.qgemm._quantize_groups.default
