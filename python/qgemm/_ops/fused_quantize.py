"""`rms_norm_quantize` and `gate_quantize`: a quantizer with a prologue, in one pass."""

from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks
from qgemm._core.epilogue import GATED_ACTIVATIONS
from qgemm._core.formats import FORMATS, Format
from qgemm._core.operand import Operand
from qgemm._core.problems import Glu, Norm, Quantize
from qgemm._core.quantized import QuantizedTensor
from qgemm._ops import arguments, outputs
from qgemm._ops.autograd import refusal
from qgemm._ops.library import op

FUSED_FORMATS = ("fp8", "int8", "fp8_block")
_OP_NAMES = (*FUSED_FORMATS, None)  # None leaves the values in the dtype of x


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    format: str,
    *,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
) -> QuantizedTensor:
    """Quantize `x * rsqrt(mean(x ** 2) + eps) * weight`, which is worked out in float32.

    Args:
        x: bfloat16, float16 or float32 activations, [..., K].
        weight: [K], of any of those dtypes.
        format: "fp8" or "int8", with a scale for each token, or "fp8_block".
        eps: What the mean of the squares is raised by.
        residual: Shaped as `x`, which is first added into it in place. It is then normalized.
        scale: "fp8" and "int8" only: one static scale, in place of the dynamic ones.
    """
    checks.one_of("format", format, FUSED_FORMATS)
    refused = None
    if scale is not None:
        inputs = {"x": x, "weight": weight, "residual": residual, "scale": scale}
        refused = refusal("rms_norm_quantize", inputs)
    parts = RMS_NORM_QUANTIZE(x, weight, format, eps, scale, residual, None)
    return _as_quantized(parts, format, scale, refused)


def gate_quantize(
    x: Tensor, format: str, *, activation: str = "silu", scale: Tensor | None = None
) -> QuantizedTensor:
    """Quantize `activation(gate) * up`, which is worked out in float32.

    Args:
        x: bfloat16, float16 or float32, [..., 2K]: the gate, and then up.
        format: "fp8" or "int8", with a scale for each token, or "fp8_block".
        activation: One of the gates that docs/epilogues.md lists.
        scale: "fp8" and "int8" only: one static scale, in place of the dynamic ones.
    """
    checks.one_of("format", format, FUSED_FORMATS)
    checks.one_of("activation", activation, GATED_ACTIVATIONS)
    refused = None if scale is None else refusal("gate_quantize", {"x": x, "scale": scale})
    return _as_quantized(GATE_QUANTIZE(x, format, activation, scale), format, scale, refused)


def _as_quantized(
    parts: tuple[Tensor, Tensor], name: str, static: Tensor | None, refused: Tensor | None
) -> QuantizedTensor:
    """Dynamic scales carry the op's refusal of a gradient. A static one must be given it."""
    data, scales = parts
    axis: int | None = -1
    if static is not None:
        scales, axis = arguments.float32(static).view((1,) * data.dim()), None
        scales = scales if refused is None else scales + refused
    block = FORMATS[name].block
    return QuantizedTensor._trusted(data, scales, name, axis, data.shape, block, None, None)


def _empty_parts(x: Tensor, k: int, name: str | None, scale: Tensor | None) -> tuple[Tensor, ...]:
    """Block scales are column-major, as the GEMMs read them."""
    format, leading = FORMATS.get(name or ""), x.shape[:-1]
    data = x.new_empty(*leading, k, dtype=x.dtype if format is None else format.dtype)
    if format is None or scale is not None:
        return data, x.new_empty(0, dtype=torch.float32)
    if format.block is None:
        return data, x.new_empty(*leading, 1, dtype=torch.float32)
    strides = [1]
    for size in reversed(leading):
        strides.append(strides[-1] * size)
    strides = [*reversed(strides[:-1]), strides[-1]]
    return data, x.new_empty_strided(format.scale_shape(data.shape), strides, dtype=torch.float32)


def _empty_norm(x: Tensor, _: Tensor, name: str | None, *rest: Any) -> tuple[Tensor, ...]:
    return _empty_parts(x, x.shape[-1] if x.dim() else 0, name, rest[1])


def _empty_gate(x: Tensor, name: str | None, _: str, scale: Tensor | None) -> tuple[Tensor, ...]:
    return _empty_parts(x, x.shape[-1] // 2 if x.dim() else 0, name, scale)


@op(
    "_rms_norm_quantize(Tensor x, Tensor weight, str? format, float eps, Tensor? scale, "
    "Tensor!? residual, Tensor? addend) -> (Tensor, Tensor)",
    fake=_empty_norm,
    starts_in_cpp=True,
)
def _rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    name: str | None,
    eps: float,
    scale: Tensor | None,
    residual: Tensor | None,
    addend: Tensor | None,
) -> tuple[Tensor, ...]:
    """`addend` is one more term, which is only read. With it, the sum is normalized unrounded."""
    m, k = arguments.tokens("x", x)
    arguments.norm("x", x, "weight", weight, eps, residual)
    if addend is not None:
        checks.dtype("addend", addend, (x.dtype,), ", to match x")
        if addend.shape != x.shape:
            raise checks.bad_shape("addend", addend, f"shape {tuple(x.shape)}", x=x)
    outputs.check_writable({"residual": residual}, x=x, weight=weight, scale=scale, addend=addend)
    parts, rows = _target(x, m, k, name, scale)
    matrix = None if residual is None else outputs.as_matrix(residual, k)
    norm = Norm(weight, eps, matrix)
    if addend is not None:
        x, addend = x.contiguous(), addend.contiguous().view(m, k)
        norm = norm._replace(rounds_sum=False, addend=addend)
    _run("rms_norm_quantize", x, m, rows, scale, norm)
    if residual is not None and matrix is not None:
        outputs.write_back(residual, matrix)
    return parts


@op(
    "_gate_quantize(Tensor x, str? format, str activation, Tensor? scale) -> (Tensor, Tensor)",
    fake=_empty_gate,
    starts_in_cpp=True,
)
def _gate_quantize(
    x: Tensor, name: str | None, activation: str, scale: Tensor | None
) -> tuple[Tensor, ...]:
    m, k = arguments.tokens("x", x)[0], arguments.gate_width("x", x)
    checks.one_of("activation", activation, GATED_ACTIVATIONS)
    parts, rows = _target(x, m, k, name, scale)
    _run("gate_quantize", x, m, rows, scale, Glu(activation))
    return parts


def _target(
    x: Tensor, m: int, k: int, name: str | None, scale: Tensor | None
) -> tuple[tuple[Tensor, ...], Operand]:
    """The op's results, and the same as an operand of `m` rows."""
    checks.one_of("format", name, _OP_NAMES)
    if scale is not None:
        checks.one_of("format, with a static scale,", name, FUSED_FORMATS[:2])
        scale = arguments.float32(checks.scalar("scale", scale, checks.FLOATS))
    parts = data, scales = _empty_parts(x, k, name, scale)
    if name is None:
        return parts, Operand.plain(data.view(m, k))
    format: Format = FORMATS[name]
    if scale is not None:
        return parts, Operand(format.with_one_scale(), data.view(m, k), scale, k)
    return parts, Operand.from_grid(format, data.view(m, k), scales.view(m, scales.shape[-1]), k)


def _run(
    name: str, x: Tensor, m: int, rows: Operand, scale: Tensor | None, prologue: Norm | Glu
) -> None:
    dispatcher, rule, static = _backends.select(name, x.device), rows.format.rule, scale is not None
    if m and rows.k:
        dispatcher.run(Quantize(x.reshape(m, -1), rows, rule, static, prologue=prologue))
    elif rows.scales is not None and not static:
        rows.scales.fill_(rule.least_scale)


RMS_NORM_QUANTIZE = torch.ops.qgemm._rms_norm_quantize.default
GATE_QUANTIZE = torch.ops.qgemm._gate_quantize.default
