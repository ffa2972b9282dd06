"""`fused_mlp`: a norm, a GEMM, a gate and a GEMM, with each quantizer in the step before it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm._core import checks, limits
from qgemm._core.epilogue import ACTIVATIONS, GATED_ACTIVATIONS
from qgemm._core.formats import FORMATS, Format
from qgemm._core.problems import is_w8a8
from qgemm._core.quantized import QuantizedTensor
from qgemm._ops import arguments, outputs
from qgemm._ops.fused_quantize import GATE_QUANTIZE, RMS_NORM_QUANTIZE
from qgemm._ops.library import op
from qgemm._ops.linear import bare_codes, inferred_formats, linear
from qgemm._ops.prepacked import PrepackedWeight, as_weight, refusing

AnyWeight = Tensor | QuantizedTensor | PrepackedWeight


class _Projection(NamedTuple):
    """A checked weight, as `linear` takes it."""

    weight: AnyWeight
    scales: Tensor | None
    x_format: Format | None

    def of(self, x: Tensor | QuantizedTensor, dtype: torch.dtype) -> Tensor:
        return linear(x, self.weight, self.scales, out_dtype=dtype)

    def of_parts(self, data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        if (format := self.x_format) is None:
            return self.of(data, dtype)
        fields = format.name, -1, data.shape, format.block, None, None
        return self.of(QuantizedTensor._trusted(data, scales, *fields), dtype)

    @property
    def name(self) -> str | None:
        return None if self.x_format is None else self.x_format.name


def fused_mlp(
    x: Tensor,
    w13: AnyWeight,
    w2: AnyWeight,
    w13_scales: Tensor | None = None,
    w2_scales: Tensor | None = None,
    *,
    activation: str = "silu",
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    residual: Tensor | None = None,
) -> Tensor:
    """A gated MLP, after an optional residual add and RMSNorm. The result has the dtype of `x`.

    Each GEMM's input is quantized as `linear` would do for its weight.

    Args:
        x: bfloat16, float16 or float32 activations, [..., H].
        w13: [2I, H], the gate's rows and then up's: any weight that `linear` takes.
        w2: [N, I], likewise. N is usually H.
        w13_scales: For codes, as `linear`'s `weight_scales`.
        w2_scales: The same.
        activation: One of the gates that docs/epilogues.md lists.
        norm_weight: [H]. With it, the input is first normalized as by `rms_norm_quantize`.
        eps: The norm's.
        residual: Shaped as `x`, which is first added into it in place. It is then the input.
    """
    checks.one_of("activation", activation, GATED_ACTIVATIONS)
    options: Any = activation, norm_weight, eps, residual
    is_tracked = torch.is_grad_enabled() and any(
        getattr(each, "requires_grad", False) for each in (x, norm_weight, residual)
    )
    if not is_tracked:
        first, second = bare_codes("w13", w13, w13_scales), bare_codes("w2", w2, w2_scales)
        if first is not None and second is not None:
            out = _FUSED_MLP(x, *first, *second, *options)
            return refusing(out, *(each for each in (w13, w2) if not isinstance(each, Tensor)))
    projections = _checked(x, w13, w13_scales, w2, w2_scales, *options)
    return (_with_gradients if is_tracked else _in_steps)(x, *projections, *options)


def _empty_result(x: Tensor, w13: Tensor, w13_scales: Tensor, w2: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], *w2.shape[:1]))


@op(
    "_fused_mlp(Tensor x, Tensor w13, Tensor w13_scales, Tensor w2, Tensor w2_scales, "
    "str activation, Tensor? norm_weight, float eps, Tensor!? residual) -> Tensor",
    fake=_empty_result,
    starts_in_cpp=True,
)
def _fused_mlp(x: Tensor, *inputs: Any) -> Tensor:
    """With FP8 or INT8 codes. C++ makes its four launches in one call."""
    *weights, activation, norm_weight, _, residual = inputs
    checks.one_of("activation", activation, GATED_ACTIVATIONS)
    projections = _checked(x, *inputs)
    named = dict(zip(("w13", "w13_scales", "w2", "w2_scales"), weights, strict=True))
    outputs.check_writable({"residual": residual}, x=x, norm_weight=norm_weight, **named)
    return _in_steps(x, *projections, *inputs[4:])


def _in_steps(
    x: Tensor,
    w13: _Projection,
    w2: _Projection,
    activation: str,
    norm_weight: Tensor | None,
    eps: float,
    residual: Tensor | None,
) -> Tensor:
    if norm_weight is None:
        both = w13.of(x if residual is None else residual.add_(x), x.dtype)
    else:
        normal = RMS_NORM_QUANTIZE(x, norm_weight, w13.name, eps, None, residual, None)
        both = w13.of_parts(normal[0], normal[1], x.dtype)
    hidden = GATE_QUANTIZE(both, w2.name, activation, None)
    return w2.of_parts(hidden[0], hidden[1], x.dtype)


def _with_gradients(
    x: Tensor,
    w13: _Projection,
    w2: _Projection,
    activation: str,
    norm_weight: Tensor | None,
    eps: float,
    residual: Tensor | None,
) -> Tensor:
    """The same steps, with torch's norm and gate, which autograd can follow."""
    dtype = x.dtype

    def project(projection: _Projection, values: Tensor) -> Tensor:
        return projection.of(values.to(dtype) if projection.x_format is None else values, dtype)

    if residual is not None:
        x = residual.add_(x).clone()  # the next layer adds to it again
    if norm_weight is not None:
        x = x.float()
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * norm_weight
    both = project(w13, x).float()
    gate, up = both.unflatten(-1, (2, both.shape[-1] // 2)).unbind(-2)
    return project(w2, ACTIVATIONS[activation].gate(gate, up))


def _checked(x: Tensor, *inputs: Any) -> tuple[_Projection, _Projection]:
    """Whatever a later step would refuse is refused here, before the residual is written."""
    w13, w13_scales, w2, w2_scales, _, norm_weight, eps, residual = inputs
    checks.tensor("x", x)
    checks.dtype("x", x, checks.FLOATS)
    first, second = _projection("w13", w13, w13_scales, x), _projection("w2", w2, w2_scales, x)
    if w13.shape[0] % 2:
        raise checks.bad_shape("w13", w13, "shape (2I, H): the gate's rows, and then up's")
    if not x.dim() or x.shape[-1] != w13.shape[1]:
        raise checks.bad_shape("x", x, f"shape (..., {w13.shape[1]})", w13=w13)
    if 2 * w2.shape[1] != w13.shape[0]:
        raise checks.bad_shape("w2", w2, f"shape (N, {w13.shape[0] // 2})", w13=w13)
    arguments.norm("x", x, "norm_weight", norm_weight, eps, residual)
    if not torch.compiler.is_compiling():
        m, _ = limits.matrix("x", x.shape)
        limits.result("x", m, "w13", w13.shape[0])
        limits.result("x", m, "w2", w2.shape[0])
    return first, second


def _projection(name: str, weight: AnyWeight, scales: Tensor | None, x: Tensor) -> _Projection:
    x_format: Format | None
    if isinstance(weight, Tensor):
        checks.tensor(f"{name}_scales", scales)
        parts: Any = {name: weight, f"{name}_scales": scales}
        format, x_format = inferred_formats(name, *parts.values())
    else:
        scheme, _, stored = as_weight(name, weight, scales, 2)
        format, x_format = scheme.weight, scheme.activation
        parts = {f"{name}'s {key}": part for key, part in stored.items() if part is not None}
    for key, part in parts.items():
        checks.same_device(key, part, "x", x)
    _, k = limits.matrix(name, weight.shape)
    if x_format is FORMATS["int8"] and is_w8a8(x_format, format):
        limits.int8_sum(name, k)
    return _Projection(weight, scales, x_format)


_FUSED_MLP = torch.ops.qgemm._fused_mlp.default
