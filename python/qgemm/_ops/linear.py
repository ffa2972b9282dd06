"""`linear`, and the op under `qgemm.nn.Linear`: a quantizer, then a GEMM."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qgemm import _backends
from qgemm._core import checks, limits, sparsity
from qgemm._core.epilogue import ACTIVATIONS, Epilogue
from qgemm._core.formats import ALL_SCHEMES, BLOCK, SCHEMES, Format, Scheme
from qgemm._core.groups import DENSE
from qgemm._core.operand import Operand
from qgemm._core.problems import Gemm, Quantize, is_w8a8
from qgemm._core.sizes import ceil_div
from qgemm._ops import arguments
from qgemm._ops.autograd import Call, Gradient, Wanted, through
from qgemm._ops.decoded_gemm import dgrad
from qgemm._ops.library import op

_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
_STATIC = "Tensor? input_scale, Tensor? input_zero_point"
# The schemes that `linear` can tell from its tensors, and whose calls start in C++.
_W8A8 = {
    name
    for name, each in SCHEMES.items()
    if each.activation and is_w8a8(each.activation, each.weight) and not each.weight.sparse
}


def linear(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    asymmetric: bool = False,
    input_scale: Tensor | None = None,
    input_zero_point: Tensor | None = None,
) -> Tensor:
    """Quantize `x` and multiply it by a quantized weight. The result has the dtype of `x`.

    It has gradients for `x`, straight through its quantizing, and for `bias`.

    Args:
        x: bfloat16, float16 or float32 activations, [..., K].
        weight: FP8 or INT8 codes, [N, K].
        weight_scales: One element, [N] or [N, 1], and `x` is quantized per token; or
            [ceil(N/128), ceil(K/128)], and `x` is quantized per token and 128 of K.
        bias: [N], of any float dtype.
        activation: "relu", "gelu", "gelu_tanh" or "silu", applied in float32.
        asymmetric: INT8 only: give each token a zero point as well as a scale.
        input_scale: One static scale for all of `x`, in place of the dynamic ones.
        input_zero_point: INT8 only: the static zero point that goes with `input_scale`.
    """
    return _LINEAR(
        x, weight, weight_scales, bias, activation, asymmetric, input_scale, input_zero_point, None
    )


def scheme_linear(
    x: Tensor, scheme: Scheme, k: int, parts: Mapping[str, Any], bias: Tensor | None
) -> Tensor:
    """`x` [..., k] by a weight in any scheme, whose `parts` are named as in `_core.parts`."""
    weight, scales = parts["weight"], parts["weight_scale"]
    static = parts.get("input_scale"), parts.get("input_zero_point")
    if scheme.name in _W8A8:
        return _LINEAR(x, weight, scales, bias, None, scheme.asymmetric, *static, None)
    meta = parts.get("weight_meta")
    return _SCHEME_LINEAR(x, weight, scales, meta, bias, scheme.name, k, *static)


def _empty_result(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], *weight.shape[:1]))


def _gradients(grad: Tensor, b: Operand, wanted: Wanted) -> dict[str, Tensor]:
    grad = grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1])
    found = {"x": dgrad(grad, b)} if "x" in wanted else {}
    return found | ({"bias": grad.sum(0, dtype=torch.float32)} if "bias" in wanted else {})


def _linear_backward(call: Call, grad: Tensor, wanted: Wanted) -> dict[str, Tensor]:
    if call.activation is not None:
        with torch.enable_grad():
            before = _LINEAR(**vars(call) | {"x": call.x.float(), "activation": None})
        grad = through(ACTIVATIONS[call.activation].function, before, grad).to(grad.dtype)
    b = _inferred_weight(call.weight, call.weight_scales, *call.weight.shape)
    return _gradients(grad, b, wanted)


def _scheme_backward(call: Call, grad: Tensor, wanted: Wanted) -> dict[str, Tensor]:
    format = ALL_SCHEMES[call.scheme].weight
    scales = arguments.scale_values(format, call.weight_scale)
    b = Operand.from_grid(format, call.weight, scales, call.k)
    return _gradients(grad, b._replace(meta=call.weight_meta), wanted)


def _floats(call: Call) -> tuple[str, ...]:
    return "x", "bias"


def _unread(call: Call, wanted: Wanted) -> tuple[str, ...]:
    return () if getattr(call, "activation", None) else _floats(call)


@op(
    "_linear(Tensor x, Tensor weight, Tensor weight_scales, Tensor? bias, str? activation, "
    f"bool asymmetric, {_STATIC}, Tensor? column_sums) -> Tensor",
    fake=_empty_result,
    gradient=Gradient(_floats, _linear_backward, _unread),
    starts_in_cpp=True,
)
def _linear(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    activation: str | None,
    asymmetric: bool,
    input_scale: Tensor | None,
    input_zero_point: Tensor | None,
    column_sums: Tensor | None,
) -> Tensor:
    """`column_sums` is `weight.sum(1)` in int32, which zero points need, if the caller has it."""
    checks.dtype("weight", weight, checks.CODES)
    if weight.dim() != 2:
        raise checks.bad_shape("weight", weight, "rank 2: (N, K)")
    n, k = limits.matrix("weight", weight.shape)
    m = _checked_rows(x, weight, n, k)
    b = _inferred_weight(weight, weight_scales, n, k)
    bias = arguments.bias_vector(bias, n)
    checks.one_of("activation", activation, arguments.EPILOGUE_ACTIVATIONS)
    scale, zero_point = _static_parameters(input_scale, input_zero_point, asymmetric)
    zero_points = asymmetric or zero_point is not None
    sums = _checked_sums(weight, column_sums, asymmetric) if zero_points else None
    if b.format.element.is_integer:
        limits.int8_sum("weight", k, zero_points)
        scheme = "int8_azp" if zero_points else "int8"
    else:
        scheme = "fp8" if b.format.block is None else "fp8_block"
    epilogue = Epilogue(bias, activation, sums)
    return _run(x, m, SCHEMES[scheme].activation, b, epilogue, scale, zero_point)


@op(
    "_scheme_linear(Tensor x, Tensor weight, Tensor weight_scale, Tensor? weight_meta, "
    f"Tensor? bias, str scheme, int k, {_STATIC}) -> Tensor",
    fake=_empty_result,
    gradient=Gradient(_floats, _scheme_backward, _unread),
)
def _scheme_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    meta: Tensor | None,
    bias: Tensor | None,
    name: str,
    k: int,
    input_scale: Tensor | None,
    input_zero_point: Tensor | None,
) -> Tensor:
    scheme = ALL_SCHEMES[name]
    if weight.dim() != 2:
        raise checks.bad_shape("weight", weight, "rank 2: (N, K)")
    n, _ = limits.matrix("weight", (weight.shape[0], k))
    m = _checked_rows(x, weight, n, k)
    b = arguments.stored_weight("weight", weight, "weight_scale", scales, scheme.weight, (n, k))
    if scheme.weight.sparse:
        if meta is None:
            raise checks.bad_type("weight_meta", meta, "a tensor")
        b = b._replace(meta=meta, k=sparsity.compressed_size(weight, meta)[1])
    if scheme.activation is not None and scheme.activation.element.is_integer:
        limits.int8_sum("weight", k)
    scale, _ = _static_parameters(input_scale, input_zero_point, False)
    return _run(x, m, scheme.activation, b, Epilogue(arguments.bias_vector(bias, n)), scale, None)


_LINEAR = torch.ops.qgemm._linear.default
_SCHEME_LINEAR = torch.ops.qgemm._scheme_linear.default


def _run(
    x: Tensor,
    m: int,
    format: Format | None,
    b: Operand,
    epilogue: Epilogue,
    scale: Tensor | None,
    zero_point: Tensor | None,
) -> Tensor:
    """Multiply the `m` rows of `x`, in `format`, by `b`. A `scale` is a static one."""
    device, (*leading, k), n = x.device, x.shape, b.data.shape[0]
    dispatcher = _backends.select("linear", device)
    result = x.new_empty(*leading, n)
    if not (m and n):
        return result
    out, x = (result, x) if len(leading) == 1 else (result.view(m, n), x.reshape(m, k))
    if k < b.k:  # a sparse weight ends in a whole group of four
        x = functional.pad(x, (0, b.k - k))

    if format is not None and format.zero_points and epilogue.column_sums is None:
        epilogue = epilogue._replace(column_sums=_column_sums(dispatcher, b))

    if format is None:
        a = Operand.plain(x.bfloat16() if x.dtype == torch.float32 else x)
    elif not k:
        a = Operand.empty(format, m, 0, device, x.new_ones(1, dtype=torch.float32))
    elif scale is None:
        a = Operand.empty(format, m, b.k, device)
        dispatcher.run(Quantize(x, a, format.rule))
    else:
        a = Operand.empty(format, m, b.k, device, scale, zero_point)
        target = Operand(format.with_one_scale(), a.data, scale, b.k, zero_point)
        dispatcher.run(Quantize(x, target, format.rule, True))
    dispatcher.run(Gemm(out, a, b, epilogue, DENSE, True))
    return result


def _checked_rows(x: Tensor, weight: Tensor, n: int, k: int) -> int:
    checks.dtype("x", x, checks.FLOATS)
    m, columns = limits.matrix("x", x.shape) if x.dim() else (0, None)
    if columns != k:
        raise checks.bad_shape("x", x, f"shape (..., {k})", weight=weight)
    limits.result("x", m, "weight", n)
    return m


def _inferred_weight(weight: Tensor, scales: Tensor, n: int, k: int) -> Operand:
    checks.dtype("weight_scales", scales, checks.FLOATS)
    if scales.shape in ((n, 1), (n,)) or scales.numel() == 1:
        scales = arguments.vector(arguments.float32(scales))
        return Operand(arguments.BY_ROW[weight.dtype], weight, scales, k)
    blocks = (ceil_div(n, BLOCK), ceil_div(k, BLOCK))
    if scales.shape != blocks:
        wanted = (
            f"one element, shape ({n},) or ({n}, 1) for per-channel scales, or shape {blocks} "
            "for FP8 block scales"
        )
        raise checks.bad_shape("weight_scales", scales, wanted, weight=weight)
    checks.dtype("weight", weight, checks.FP8, " when weight_scales are block scales")
    return Operand(arguments.BY_SQUARE_BLOCK[weight.dtype], weight, arguments.float32(scales), k)


def _static_parameters(
    scale: Tensor | None, zero_point: Tensor | None, asymmetric: bool
) -> tuple[Tensor | None, Tensor | None]:
    if scale is None:
        if zero_point is not None:
            raise ValueError("input_zero_point is given without input_scale, which it needs.")
        return None, None
    scale = arguments.float32(checks.scalar("input_scale", scale, checks.FLOATS))
    if zero_point is not None:
        return scale, checks.scalar("input_zero_point", zero_point, _INTEGERS).int()
    if asymmetric:
        raise ValueError("asymmetric is set with a static input_scale, so give input_zero_point.")
    return scale, None


def _checked_sums(weight: Tensor, given: Tensor | None, asymmetric: bool) -> Tensor | None:
    cause = " when asymmetric is set" if asymmetric else " when input_zero_point is given"
    checks.dtype("weight", weight, checks.INT8, cause)
    return None if given is None else arguments.column_sums("column_sums", given, weight.shape[0])


def _column_sums(dispatcher: _backends.Dispatcher, b: Operand) -> Tensor:
    """As a GEMM by a row of ones, since `torch.sum` would first copy the weight to int32.

    Under the limit on K no sum passes 2^24, so float32 holds it exactly.
    """
    one = b.data.new_ones(1, dtype=torch.float32)
    ones, sums = Operand.empty(b.format, 1, b.k, one.device, one), one.new_empty(1, len(b.data))
    ones.data.fill_(1)
    dispatcher.run(Gemm(sums, ones, b._replace(scales=one)))
    return sums[0].int()
