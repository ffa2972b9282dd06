"""`linear`, and the op under `qgemm.nn.Linear`: a quantizer, then a GEMM."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qgemm import _backends
from qgemm._core import checks, limits, sparsity
from qgemm._core.epilogue import ACTIVATIONS, Epilogue
from qgemm._core.formats import (
    ALL_SCHEMES,
    BLOCK,
    FORMATS,
    KEYED,
    SCHEMES,
    SQUARE_BLOCK,
    Format,
    Scheme,
    format_named,
)
from qgemm._core.groups import DENSE
from qgemm._core.operand import Operand
from qgemm._core.prepacked import PREPACKED, format_of
from qgemm._core.prepacking import Layout
from qgemm._core.problems import Gemm, Quantize, is_w8a8
from qgemm._core.quantized import QuantizedTensor
from qgemm._core.sizes import ceil_div
from qgemm._ops import arguments
from qgemm._ops.autograd import Call, Gradient, Wanted, through
from qgemm._ops.decoded_gemm import dgrad
from qgemm._ops.library import op
from qgemm._ops.matmul import Fields, as_operand
from qgemm._ops.prepacked import PrepackedWeight, as_weight, refusing, weight_fields

_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
_STATIC = "Tensor? input_scale, Tensor? input_zero_point"
_OUT_DTYPE = "ScalarType? out_dtype=None"
# The keys of the formats that `_linear` can tell from its tensors, and of those that it gives `x`.
_W8A8 = {
    (weight, tokens)
    for weights, tokens in (
        (("fp8/row", "fp8/tensor", "fp8_e5m2/row", "fp8_e5m2/tensor"), "fp8/row"),
        (("int8/row", "int8/tensor"), "int8/row"),
        (("int8/row",), "int8/row/zp"),
        (("fp8_block/128x128",), "fp8_block/1x128"),
    )
    for weight in weights
}


def linear(
    x: Tensor | QuantizedTensor,
    weight: Tensor | QuantizedTensor | PrepackedWeight,
    weight_scales: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    asymmetric: bool = False,
    input_scale: Tensor | None = None,
    input_zero_point: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiply `x` by a quantized weight.

    FP8 and INT8 weights quantize `x` first, and the others do not, unless `prepack` was told
    otherwise. It has gradients for `x`, straight through its quantizing, and for `bias`.

    Args:
        x: bfloat16, float16 or float32 activations, [..., K]. Or a `QuantizedTensor` that is
            quantized along K, which is multiplied as it is.
        weight: [N, K]: a `QuantizedTensor` of any format, a prepacked one, or FP8 or INT8 codes.
        weight_scales: For codes: one element, [N] or [N, 1], and `x` is quantized per token; or
            [ceil(N/128), ceil(K/128)], and `x` is quantized per token and 128 of K.
        bias: [N], of any float dtype.
        activation: one that docs/epilogues.md lists, such as "gelu", applied in float32.
        asymmetric: INT8 only: give each token a zero point as well as a scale.
        input_scale: One static scale for all of `x`, in place of the dynamic ones.
        input_zero_point: INT8 only: the static zero point that goes with `input_scale`.
        out_dtype: bfloat16, float16 or float32. By default that of `x`, or bfloat16 for a
            quantized one.
    """
    quantizing = asymmetric, input_scale, input_zero_point
    if isinstance(x, QuantizedTensor):
        if asymmetric or input_scale is not None or input_zero_point is not None:
            raise ValueError(
                "x is already quantized, so asymmetric, input_scale and input_zero_point must not "
                "be given."
            )
        return _of_quantized(x, weight, weight_scales, bias, activation, out_dtype)
    if isinstance(weight, Tensor):
        return _LINEAR(x, weight, weight_scales, bias, activation, *quantizing, None, out_dtype)
    scheme, shape, parts = as_weight("weight", weight, weight_scales, 2)
    out = _by_scheme(x, scheme, shape[1], parts, bias, activation, *quantizing, out_dtype)
    return out if weight._refusal is None else refusing(out, weight)


def _of_quantized(
    x: QuantizedTensor,
    weight: Tensor | QuantizedTensor | PrepackedWeight,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    if not x.shape:
        raise ValueError("x has shape (). It must have rank 1 or more: (..., K).")
    format, k = format_named(x.format, x.block, x.axis is None), x.shape[-1]
    serves_any_axis = format.granularity == "tensor" or format.block_rows > 1
    if not serves_any_axis and x.axis not in (-1, len(x.shape) - 1):
        raise ValueError(f"x is quantized along axis {x.axis}. It must be quantized along K.")
    tokens = x.data, x.scales, x.zero_points, x.global_scale, format.key
    rest = k, bias, activation, out_dtype or torch.bfloat16
    if (codes := bare_codes("weight", weight, weight_scales)) is not None:
        out = _QUANTIZED_LINEAR(*tokens, *codes, None, None, None, *rest)
    else:
        scheme, shape, parts = as_weight("weight", weight, weight_scales, 2)
        _check_columns(x.shape, *shape)
        out = _QUANTIZED_LINEAR(*tokens, *weight_fields(scheme, parts), *rest)
    return refusing(out, x) if isinstance(weight, Tensor) else refusing(out, x, weight)


def bare_codes(name: str, weight: object, scales: Any) -> tuple[Tensor, Tensor] | None:
    """A weight's codes and scales, if an op can tell its scheme from them."""
    if isinstance(weight, Tensor):
        return weight, scales
    scheme, _, parts = as_weight(name, weight, scales, 2)
    return (parts["weight"], parts["weight_scale"]) if _keys(scheme) in _W8A8 else None


def _keys(scheme: Scheme) -> tuple[str, str | None]:
    return scheme.weight.key, None if scheme.activation is None else scheme.activation.key


# By the names of layers' schemes, what each op must be told. A decoding model is bound by the host,
# so a layer's call works none of this out.
_ASYMMETRIC = {name: each.asymmetric for name, each in ALL_SCHEMES.items() if _keys(each) in _W8A8}
_LAYOUTS = {
    name: tuple(PREPACKED[_keys(each)].prepacked)
    for name, each in ALL_SCHEMES.items()
    if _keys(each) in PREPACKED
}
_SPARSE = {each.weight.dtype: each for each in SCHEMES.values() if each.weight.sparse}


def scheme_linear(
    x: Tensor, scheme: Scheme, k: int, parts: Mapping[str, Any], bias: Tensor | None
) -> Tensor:
    """`x` [..., k] by a weight whose `parts` are those of `_core.parts`, or are prepacked."""
    if "input_scale" not in parts:
        name = scheme.name
        if name in _ASYMMETRIC:
            codes, scales = parts["weight"], parts["weight_scale"]
            return _LINEAR(x, codes, scales, bias, None, _ASYMMETRIC[name], None, None, None)
        if "packed_data" in parts and name in _LAYOUTS:
            data, records = parts["packed_data"], parts["packed_records"]
            scales, (element, group, fp8_tokens) = parts["packed_channel_scales"], _LAYOUTS[name]
            return _PREPACKED_LINEAR(
                x, data, records, scales, bias, None, element, group, fp8_tokens, k
            )
        if "weight_meta" in parts:
            codes, scales = parts["weight"], parts["weight_scale"]
            return _SPARSE_LINEAR(x, codes, scales, parts["weight_meta"], k, bias)
    static = parts.get("input_scale"), parts.get("input_zero_point")
    return _by_scheme(x, scheme, k, parts, bias, None, scheme.asymmetric, *static)


def _by_scheme(
    x: Tensor,
    scheme: Scheme,
    k: int,
    parts: Mapping[str, Any],
    bias: Tensor | None,
    activation: str | None,
    asymmetric: bool,
    scale: Tensor | None,
    zero_point: Tensor | None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    keys = _keys(scheme)
    if keys in _W8A8:
        codes, quantizing = (parts["weight"], parts["weight_scale"]), (scale, zero_point, None)
        return _LINEAR(x, *codes, bias, activation, asymmetric, *quantizing, out_dtype)
    if asymmetric or zero_point is not None:
        given = "asymmetric is set" if asymmetric else "input_zero_point is given"
        raise ValueError(
            f"{given}. That needs INT8 activations, and an INT8 weight without groups."
        )
    if scale is None and "packed_data" in parts:
        data, records = parts["packed_data"], parts["packed_records"]
        element, group, fp8_tokens = PREPACKED[keys].prepacked
        return _PREPACKED_LINEAR(
            x,
            data,
            records,
            parts["packed_channel_scales"],
            bias,
            activation,
            element,
            group,
            fp8_tokens,
            k,
            out_dtype,
        )
    weight, meta = weight_fields(scheme, parts), parts.get("weight_meta")
    return _SCHEME_LINEAR(x, *weight, meta, keys[1], k, bias, activation, scale, out_dtype)


def _empty_result(x: Tensor, weight: Tensor, *inputs: Any) -> Tensor:
    """The last of the `inputs` is `out_dtype`, unless it has its default and torch drops it."""
    dtype = inputs[-1] if isinstance(inputs[-1], torch.dtype) else x.dtype
    return x.new_empty((*x.shape[:-1], *weight.shape[:1]), dtype=dtype)


def _gradients(grad: Tensor, b: Operand, wanted: Wanted) -> dict[str, Tensor]:
    grad = grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1])
    found = {"x": dgrad(grad, b)} if "x" in wanted else {}
    return found | ({"bias": grad.sum(0, dtype=torch.float32)} if "bias" in wanted else {})


def _backward(name: str, weight: Callable[[Call], Operand]) -> Gradient:
    def backward(call: Call, grad: Tensor, wanted: Wanted) -> dict[str, Tensor]:
        if getattr(call, "activation", None) is not None:
            with torch.enable_grad():
                changes = {"activation": None, "out_dtype": torch.float32}
                before = getattr(torch.ops.qgemm, name).default(**vars(call) | changes)
            grad = through(ACTIVATIONS[call.activation].function, before, grad).to(grad.dtype)
        return _gradients(grad, weight(call), wanted)

    return Gradient(_floats, backward, _unread)


def _inferred_operand(call: Call) -> Operand:
    return _inferred_weight("weight", call.weight, call.weight_scales)


def _stored_operand(call: Call) -> Operand:
    tensors = call.weight, call.weight_scales, call.weight_zero_points, call.weight_global_scale
    b = arguments.stored_weight("weight", call.format, (call.weight.shape[0], call.k), *tensors)
    return b._replace(meta=call.weight_meta)


def _sparse_operand(call: Call) -> Operand:
    format = _SPARSE[call.weight.dtype].weight.key
    extras = {"format": format, "weight_zero_points": None, "weight_global_scale": None}
    return _stored_operand(Call(**vars(call), **extras))


def _either_operand(call: Call) -> Operand:
    tensors = call.weight, call.weight_scales, call.weight_zero_points, call.weight_global_scale
    return _any_weight(call.format, call.k, *tensors)


def _prepacked_operand(call: Call) -> Operand:
    format = format_of(Layout(call.element, call.group, call.fp8_tokens), call.records)
    return Operand(format, call.data, call.records, call.k, None, None, call.channel_scales)


def _floats(call: Call) -> tuple[str, ...]:
    return ("bias",) if hasattr(call, "x_scales") else ("x", "bias")


def _unread(call: Call, wanted: Wanted) -> tuple[str, ...]:
    return () if getattr(call, "activation", None) else _floats(call)


@op(
    "_linear(Tensor x, Tensor weight, Tensor weight_scales, Tensor? bias, str? activation, "
    f"bool asymmetric, {_STATIC}, Tensor? column_sums, {_OUT_DTYPE}) -> Tensor",
    fake=_empty_result,
    gradient=_backward("_linear", _inferred_operand),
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
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`column_sums` is `weight.sum(1)` in int32, which zero points need, if the caller has it."""
    n, k = _checked_codes("weight", weight)
    m = _checked_rows(x, n, k)
    b = _inferred_weight("weight", weight, weight_scales)
    bias = arguments.bias_vector(bias, n)
    checks.one_of("activation", activation, arguments.EPILOGUE_ACTIVATIONS)
    scale, zero_point = _static_parameters(input_scale, input_zero_point, asymmetric)
    zero_points = asymmetric or zero_point is not None
    sums = _checked_sums(weight, column_sums, asymmetric) if zero_points else None
    if b.format.element.is_integer:
        limits.int8_sum("weight", k, zero_points)
    format = SCHEMES["int8_azp"].activation if zero_points else _token_format(b.format)
    return _run(x, m, format, b, Epilogue(bias, activation, sums), scale, zero_point, out_dtype)


def inferred_formats(name: str, weight: Tensor, scales: Tensor) -> tuple[Format, Format]:
    """That of bare codes, and the one that their tokens get."""
    _checked_codes(name, weight)
    format = _inferred_weight(name, weight, scales).format
    return format, _token_format(format)


def _token_format(weight: Format) -> Format:
    if weight.element.is_integer:
        return FORMATS["int8"]
    return FORMATS["fp8" if weight.block is None else "fp8_block"]


@op(
    f"_scheme_linear(Tensor x, {arguments.WEIGHT.format('weight')}, str format, "
    "Tensor? weight_meta, str? x_format, int k, Tensor? bias, str? activation, "
    f"Tensor? input_scale, {_OUT_DTYPE}) -> Tensor",
    fake=_empty_result,
    gradient=_backward("_scheme_linear", _stored_operand),
)
def _scheme_linear(x: Tensor, *inputs: Any) -> Tensor:
    *tensors, key, meta, x_key, k, bias, activation, scale = inputs[:11]
    weight = tensors[0]
    if weight.dim() != 2:
        raise checks.bad_shape("weight", weight, "rank 2: (N, K)")
    n, _ = limits.matrix("weight", (weight.shape[0], k))
    m = _checked_rows(x, n, k)
    b, format = arguments.stored_weight("weight", key, (n, k), *tensors), KEYED.get(x_key)
    if b.format.sparse:
        if meta is None:
            raise checks.bad_type("weight_meta", meta, "a tensor")
        b = b._replace(meta=meta, k=sparsity.compressed_size(weight, meta)[1])
    if format is not None and format.element.is_integer and is_w8a8(format, b.format):
        limits.int8_sum("weight", k)
    if format is None and scale is not None:
        raise ValueError(
            "input_scale is given. It must be None, as this weight leaves x in 16 bits."
        )
    scale, _ = _static_parameters(scale, None, False)
    return _run(x, m, format, b, _epilogue(bias, activation, n), scale, None, *inputs[11:])


@op(
    "_sparse_linear(Tensor x, Tensor weight, Tensor weight_scales, Tensor weight_meta, int k, "
    "Tensor? bias) -> Tensor",
    fake=_empty_result,
    gradient=_backward("_sparse_linear", _sparse_operand),
    starts_in_cpp=True,
)
def _sparse_linear(
    x: Tensor, weight: Tensor, scales: Tensor, meta: Tensor, k: int, bias: Tensor | None
) -> Tensor:
    checks.dtype("weight", weight, tuple(_SPARSE))
    key, x_key = _keys(_SPARSE[weight.dtype])
    return _scheme_linear(x, weight, scales, None, None, key, meta, x_key, k, bias, None, None)


@op(
    "_prepacked_linear(Tensor x, Tensor data, Tensor records, Tensor channel_scales, Tensor? bias, "
    f"str? activation, str element, int group, bool fp8_tokens, int k, {_OUT_DTYPE}) -> Tensor",
    fake=_empty_result,
    gradient=_backward("_prepacked_linear", _prepacked_operand),
    starts_in_cpp=True,
)
def _prepacked_linear(x: Tensor, data: Tensor, records: Tensor, *inputs: Any) -> Tensor:
    channel_scales, bias, activation, *layout, k = inputs[:7]
    n, format = data.shape[0], format_of(Layout(*layout), records)
    m = _checked_rows(x, n, k)
    b = Operand(format, data, records, k, None, None, channel_scales)
    x_format = FORMATS["fp8"] if format.prepacked.fp8_tokens else None
    return _run(x, m, x_format, b, _epilogue(bias, activation, n), None, None, *inputs[7:])


def _empty_of_quantized(x: Tensor, *inputs: Any) -> Tensor:
    return _empty_result(x, *inputs[4:])


@op(
    f"_quantized_linear({arguments.WEIGHT.format('x')}, str x_format, "
    f"{arguments.WEIGHT.format('weight')}, str? format, int k, Tensor? bias, str? activation, "
    "ScalarType out_dtype) -> Tensor",
    fake=_empty_of_quantized,
    gradient=_backward("_quantized_linear", _either_operand),
    starts_in_cpp=True,
)
def _quantized_linear(x: Tensor, *inputs: Any) -> Tensor:
    """Without a `format`, the weight is bare codes, as `_linear` takes them."""
    *extras, x_key = inputs[:4]
    *weight, key, k, bias, activation, out_dtype = inputs[4:]
    checks.one_of("out_dtype", out_dtype, checks.FLOATS)
    b, shape = _any_weight(key, k, *weight), (*x.shape[:-1], k)
    n, (m, _) = len(b.data), limits.matrix("x", shape)
    _check_columns(shape, n, b.k)
    limits.result("x", m, "weight", n)
    a = _token_operand(KEYED[x_key], shape, b.format, x, *extras)
    if a.format.element.is_integer and is_w8a8(a.format, b.format):
        limits.int8_sum("weight", k)
    epilogue, dispatcher = _epilogue(bias, activation, n), _backends.select("linear", x.device)
    result = x.new_empty(*shape[:-1], n, dtype=out_dtype)
    if m and n:
        dispatcher.run(Gemm(result.view(m, n), a, b, epilogue, DENSE, True))
    return result


def _any_weight(key: str | None, k: int, weight: Tensor, scales: Any, *extras: Any) -> Operand:
    if key is None:
        _checked_codes("weight", weight)
        checks.tensor("weight_scales", scales)
        return _inferred_weight("weight", weight, scales)
    if weight.dim() != 2:
        raise checks.bad_shape("weight", weight, "rank 2: (N, K)")
    shape = limits.matrix("weight", (weight.shape[0], k))
    return arguments.stored_weight("weight", key, shape, weight, scales, *extras)


def _token_operand(format: Format, shape: Any, weight: Format, *parts: Any) -> Operand:
    """The parts of a quantized `x`, as a matrix in the form that suits `weight`."""
    axis = None if format.granularity == "tensor" else -1
    checks.tensor("x.scales", parts[1])
    usual = FORMATS[format.name].block
    block = None if format.block == usual else format.block or (1, shape[-1])
    a = as_operand("x", Fields(parts[0], parts[1], format.name, axis, shape, block, *parts[2:]), -1)
    if a.format.block is None and weight.block == SQUARE_BLOCK and a.data.dtype in checks.FP8:
        assert a.scales is not None  # each block gets its row's scale
        scales = a.scales[:, None].expand(len(a.data), ceil_div(a.k, BLOCK))
        return Operand(arguments.BY_ROW_BLOCK[a.data.dtype], a.data, scales, a.k)
    if a.format.block == (1, BLOCK) and weight.block is None and a.data.dtype in checks.FP8:
        assert a.scales is not None  # a weight of one block reads as having one scale
        if a.scales.shape[1] == 1:
            return Operand(arguments.BY_ROW[a.data.dtype], a.data, a.scales[:, 0], a.k)
    return a


def _epilogue(bias: Tensor | None, activation: str | None, n: int) -> Epilogue:
    checks.one_of("activation", activation, arguments.EPILOGUE_ACTIVATIONS)
    return Epilogue(arguments.bias_vector(bias, n), activation)


_PREPACKED_LINEAR = torch.ops.qgemm._prepacked_linear.default
_LINEAR = torch.ops.qgemm._linear.default
_QUANTIZED_LINEAR = torch.ops.qgemm._quantized_linear.default
_SCHEME_LINEAR = torch.ops.qgemm._scheme_linear.default
_SPARSE_LINEAR = torch.ops.qgemm._sparse_linear.default


def _run(
    x: Tensor,
    m: int,
    format: Format | None,
    b: Operand,
    epilogue: Epilogue,
    scale: Tensor | None,
    zero_point: Tensor | None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiply the `m` rows of `x`, in `format`, by `b`. A `scale` is a static one."""
    checks.one_of("out_dtype", out_dtype, (*checks.FLOATS, None))
    device, (*leading, k), n = x.device, x.shape, b.data.shape[0]
    dispatcher = _backends.select("linear", device)
    result = x.new_empty(*leading, n, dtype=out_dtype)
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


def _checked_rows(x: Tensor, n: int, k: int) -> int:
    checks.dtype("x", x, checks.FLOATS)
    m, _ = limits.matrix("x", x.shape) if x.dim() else (0, None)
    _check_columns(x.shape, n, k)
    limits.result("x", m, "weight", n)
    return m


def _check_columns(shape: Sequence[int], n: int, k: int) -> None:
    if not shape or shape[-1] != k:
        raise ValueError(
            f"x has shape {tuple(shape)}. For weight of shape {(n, k)} it must have shape "
            f"(..., {k})."
        )


def _checked_codes(name: str, weight: Tensor) -> tuple[int, int]:
    checks.dtype(name, weight, checks.CODES)
    if weight.dim() != 2:
        raise checks.bad_shape(name, weight, "rank 2: (N, K)")
    return limits.matrix(name, weight.shape)


def _inferred_weight(name: str, weight: Tensor, scales: Tensor) -> Operand:
    n, k = weight.shape
    checks.dtype(f"{name}_scales", scales, checks.FLOATS)
    if scales.shape in ((n, 1), (n,)) or scales.numel() == 1:
        scales = arguments.vector(arguments.float32(scales))
        return Operand(arguments.BY_ROW[weight.dtype], weight, scales, k)
    blocks = (ceil_div(n, BLOCK), ceil_div(k, BLOCK))
    if scales.shape != blocks:
        wanted = (
            f"one element, shape ({n},) or ({n}, 1) for per-channel scales, or shape {blocks} "
            "for FP8 block scales"
        )
        raise checks.bad_shape(f"{name}_scales", scales, wanted, **{name: weight})
    checks.dtype(name, weight, checks.FP8, f" when {name}_scales are block scales")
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
