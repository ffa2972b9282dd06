"""`fused_moe`, and the op under `qgemm.nn.Experts`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks, limits
from qgemm._core.epilogue import ExpertGate
from qgemm._core.formats import BLOCK, FORMATS, KEYED, PLAIN, SCHEMES, Format, Scheme
from qgemm._core.operand import Operand
from qgemm._core.prepacked import EVERY_FORMAT
from qgemm._core.problems import Moe, is_w8a8
from qgemm._core.quantized import QuantizedTensor
from qgemm._core.sizes import ceil_div
from qgemm._ops import arguments
from qgemm._ops.autograd import Call, Gradient, Wanted
from qgemm._ops.library import op
from qgemm._ops.moe import backward
from qgemm._ops.prepacked import PrepackedWeight, as_weight, plain_parts, refusing, weight_fields

_WEIGHTS = [
    name + part
    for name in ("w13", "w2")
    for part in ("", "_scales", "_zero_points", "_global_scale", "_format")
]
_USUAL = ExpertGate()[1:]
# The scheme that `fused_moe` takes bare weights of each dtype to have.
_BY_DTYPE = {
    scheme.weight.dtype: scheme
    for scheme in (
        SCHEMES["fp8"],
        Scheme("fp8_e5m2", FORMATS["fp8_e5m2"], FORMATS["fp8"]),
        SCHEMES["int8"],
        SCHEMES["mxfp4"],
        *(Scheme(PLAIN[dtype].name, PLAIN[dtype], None) for dtype in checks.HALVES),
    )
}


def fused_moe(
    x: Tensor,
    w13: Tensor | QuantizedTensor | PrepackedWeight,
    w2: Tensor | QuantizedTensor | PrepackedWeight,
    w13_scales: Tensor | None,
    w2_scales: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    gated: bool = True,
    gate_limit: float | None = None,
    up_limit: float | None = None,
    clamp: str = "input",
    weighted_inputs: bool = False,
) -> Tensor:
    """A mixture-of-experts layer after its router. With e = topk_ids[t, j]:

        gate, up = (x[t] @ w13[e].T + w13_bias[e]).chunk(2)
        out[t] = sum over j of topk_weights[t, j] * ((act(gate) * up) @ w2[e].T + w2_bias[e])

    It has gradients for `x`, straight through the quantizing, and for `topk_weights`, the biases
    and 16-bit weights.

    Args:
        x: bfloat16 or float16 activations, [T, H]. The result has their shape and dtype.
        w13: FP8 or INT8 codes, or values of the dtype of `x`, [E, 2I, H]: gate rows, then up rows.
            MXFP4 codes are uint8, two a byte, which halves the last size. Or, with None for its
            scales, a `QuantizedTensor` of any format, or a prepacked one.
        w2: The same kind, [E, H, I].
        w13_scales: With N and K that weight's last two sizes: [E], [E, N] or [E, N, 1]; or
            [E, ceil(N/128), ceil(K/128)] for FP8 block scales. None for 16-bit weights. MXFP4
            has uint8 or float8_e8m0fnu scales, [E, N, ceil(K/32)].
        w2_scales: The same for `w2`. Both hold block scales, or neither does.
        topk_weights: The router's weight for each choice, [T, topk].
        topk_ids: int32 or int64, [T, topk]. A choice that names no local expert adds nothing.
        activation: a gate that docs/epilogues.md lists, such as "silu".
        expert_map: int32 or int64: each id's index in the weights, or -1 if it is not among them.
        w13_bias: [E, 2I], of any float dtype.
        w2_bias: [E, H].
        gated: If False, `w13` and its bias have only the I up rows, and the hidden units are
            act(up), for an activation that a dense GEMM takes.
        gate_limit: The gate's upper bound.
        up_limit: The bound on the magnitude of up.
        clamp: "input" bounds the gate before the activation, and "output" after it. "soft" is for
            "silu": cap(gate) * sigmoid(gate) * cap(up), with cap(v) = limit * tanh(v / limit).
        weighted_inputs: Whether `topk_weights` multiply each expert's input, and not its result.
    """
    gate = ExpertGate(activation, gated, gate_limit, up_limit, clamp)
    rest = w13_bias, w2_bias, topk_weights, topk_ids, expert_map, *_options(gate, weighted_inputs)
    if isinstance(w13, Tensor):
        checks.tensor("w2", w2)
        if w13.dtype not in _BY_DTYPE:
            checks.dtype("w13", w13, tuple(_BY_DTYPE))
        scheme = _BY_DTYPE[w13.dtype]
        first, second = (w13, w13_scales, None, None), (w2, w2_scales, None, None)
        key = scheme.weight.key
        return _FUSED_MOE(x, *first, key, *second, key, _x_key(scheme), None, *rest)

    scheme, shape, up = as_weight("w13", w13, w13_scales, 3)
    if isinstance(w2, Tensor):
        raise checks.bad_type("w2", w2, "a QuantizedTensor or a prepacked weight, as w13 is")
    other, down_shape, down = as_weight("w2", w2, w2_scales, 3)
    if down_shape != (shape[0], shape[2], shape[1] // gate.halves):
        raise ValueError(
            f"w2 has shape {tuple(down_shape)}. For w13 of shape {tuple(shape)} it must have shape "
            f"{(shape[0], shape[2], shape[1] // gate.halves)}."
        )
    if (other.weight.name, other.activation) != (scheme.weight.name, scheme.activation):
        raise ValueError(f"w2 is {_describe(other)}. It must be {_describe(scheme)}, as w13 is.")
    if ("packed_data" in up) != ("packed_data" in down):
        up, down = plain_parts(scheme, shape[2], up), plain_parts(other, down_shape[2], down)
    weights = *weight_fields(scheme, up), *weight_fields(other, down)
    return refusing(_FUSED_MOE(x, *weights, _x_key(scheme), shape[2], *rest), w13, w2)


def _options(gate: ExpertGate, weighted_inputs: bool) -> tuple[Any, ...]:
    """The op's last arguments. Each that is passed costs host time."""
    return gate[:1] if gate[1:] == _USUAL and not weighted_inputs else (*gate, weighted_inputs)


def _x_key(scheme: Scheme) -> str | None:
    return None if scheme.activation is None else scheme.activation.key


def _describe(scheme: Scheme) -> str:
    activations = "16-bit" if scheme.activation is None else repr(scheme.activation.name)
    return f"{scheme.weight.name!r}, for {activations} activations"


def scheme_moe(
    x: Tensor,
    scheme: Scheme,
    w13: Mapping[str, Any],
    w2: Mapping[str, Any],
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    gate: ExpertGate,
    weighted_inputs: bool = False,
    expert_map: Tensor | None = None,
) -> Tensor:
    """`fused_moe` for weights whose parts are those of `_core.parts`, or are both prepacked."""
    up, down = weight_fields(scheme, w13), weight_fields(scheme, w2)
    rest = w13_bias, w2_bias, topk_weights, topk_ids, expert_map, *_options(gate, weighted_inputs)
    return _FUSED_MOE(x, *up, *down, _x_key(scheme), down[0].shape[1], *rest)


def _empty_result(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _floats(call: Call) -> tuple[str, ...]:
    weights = ("w13", "w2") if call.w13_scales is None else ()
    return "x", "topk_weights", "w13_bias", "w2_bias", *weights


def _backward(call: Call, grad: Tensor, wanted: Wanted) -> dict[str, Tensor]:
    inputs = tuple(vars(call)[name] for name in _WEIGHTS)
    gate = ExpertGate(*(vars(call)[name] for name in ExpertGate._fields))
    sizes = call.x.shape[1], call.w13.shape[1] // gate.halves
    operands = _operands(*sizes, *inputs, call.x_format, call.hidden)
    return backward.gradients(call, grad, wanted, gate, *operands)


@op(
    f"_fused_moe(Tensor x, {arguments.WEIGHT.format('w13')}, str w13_format, "
    f"{arguments.WEIGHT.format('w2')}, str w2_format, str? x_format, int? hidden, "
    "Tensor? w13_bias, Tensor? w2_bias, Tensor topk_weights, Tensor topk_ids, "
    "Tensor? expert_map, str activation, bool gated=True, float? gate_limit=None, "
    'float? up_limit=None, str clamp="input", bool weighted_inputs=False) -> Tensor',
    fake=_empty_result,
    gradient=Gradient(_floats, _backward),
)
def _fused_moe(x: Tensor, *inputs: Any) -> Tensor:
    """`hidden` is None for bare tensors, whose shapes tell it and the kind of their scales."""
    *weights, w13_bias, w2_bias, topk_weights, topk_ids, expert_map = inputs[:17]
    gate, weighted_inputs = (
        ExpertGate(*inputs[17:22]),
        any(inputs[22:]),
    )  # torch drops trailing defaults
    gate.check()
    count, hidden, inner = _checked_sizes(x, weights[0], weights[5], weights[4], weights[-1], gate)
    channels = gate.halves * inner
    choices = arguments.choices(topk_ids)
    _check_routing(x, topk_weights, topk_ids, expert_map)
    limits.result("topk_ids", choices, "w13", channels)
    limits.result("topk_ids", choices, "w2", hidden)
    x_format, first, second = _operands(hidden, inner, *weights)
    if x_format is not None and x_format.element.is_integer and is_w8a8(x_format, first.format):
        limits.int8_sum("w13", hidden)
        limits.int8_sum("w2", inner)
    w13_bias = arguments.group_bias("w13_bias", w13_bias, count, channels)
    w2_bias = arguments.group_bias("w2_bias", w2_bias, count, hidden)

    dispatcher = _backends.select("fused_moe", x.device)
    if not (count and hidden and choices and (expert_map is None or expert_map.numel())):
        return x.new_zeros(x.shape)
    if not inner:
        # Only w2_bias is left, as it is after one hidden unit whose weights are zero.
        x_format, w13_bias = None, None
        first = Operand.plain(x.new_zeros(count, gate.halves, hidden))
        second = Operand.plain(x.new_zeros(count, hidden, 1))
    out = torch.empty_like(x) if x.is_contiguous() else x.new_empty(x.shape)
    routing = arguments.float32(topk_weights), topk_ids, expert_map, weighted_inputs
    dispatcher.run(Moe(out, x, x_format, first, second, w13_bias, w2_bias, gate, *routing))
    return out


_FUSED_MOE = torch.ops.qgemm._fused_moe.default


def _checked_sizes(
    x: Tensor, w13: Tensor, w2: Tensor, key: str, known: int | None, gate: ExpertGate
) -> tuple[int, int, int]:
    """E, H and I."""
    checks.dtype("x", x, checks.HALVES)
    format = EVERY_FORMAT[key]
    count, rows, hidden = arguments.stack_sizes(
        "w13", w13, "(E, 2I, H)" if gate.gated else "(E, I, H)"
    )
    if rows % gate.halves:
        raise checks.bad_shape("w13", w13, "shape (E, 2I, H): as many up rows as gate rows")
    inner = rows // gate.halves
    if known is None:
        checks.dtype("w13", w13, (x.dtype if format.granularity is None else format.dtype,))
        checks.dtype("w2", w2, (w13.dtype,), ", to match w13")
        stored, note = format.width(inner), ""
        if format.element.bits == 4:
            note = f", with two {format.name.upper()} codes in a byte"
            hidden *= 2
            if hidden and w2.shape[1:2] == (hidden - 1,):  # each row of w13 has a spare nibble
                hidden -= 1
        if w2.shape != (count, hidden, stored):
            raise checks.bad_shape("w2", w2, f"shape {(count, hidden, stored)}{note}", w13=w13)
    else:
        hidden = known
    if x.dim() != 2 or x.shape[1] != hidden:
        raise ValueError(
            f"x has shape {tuple(x.shape)}. For w13 of shape {(count, rows, hidden)} it must have "
            f"shape (T, {hidden})."
        )
    limits.matrix("x", x.shape)
    return count, hidden, inner


def _check_routing(
    x: Tensor, topk_weights: Tensor, topk_ids: Tensor, expert_map: Tensor | None
) -> None:
    checks.dtype("topk_weights", topk_weights, checks.FLOATS)
    if topk_ids.shape[0] != x.shape[0]:
        raise checks.bad_shape("topk_ids", topk_ids, f"shape ({x.shape[0]}, topk)", x=x)
    if topk_weights.shape != topk_ids.shape:
        raise checks.bad_shape("topk_weights", topk_weights, "the same shape", topk_ids=topk_ids)
    if expert_map is not None:
        checks.dtype("expert_map", expert_map, checks.INDICES)
        if expert_map.dim() != 1:
            raise checks.bad_shape("expert_map", expert_map, "rank 1: an entry for each id")
        limits.experts("expert_map", expert_map.shape[0])


def _operands(hidden: int, inner: int, *weights: Any) -> tuple[Format | None, Operand, Operand]:
    """The format of each GEMM's input, and the two weights."""
    w13, w13_scales, _, _, key, w2, w2_scales, _, _, w2_key, x_key, known = weights
    x_format, format, count = KEYED.get(x_key), EVERY_FORMAT[key], w13.shape[0]
    if known is not None or format.is_mx:
        first = arguments.stored_weight("w13", key, (count, w13.shape[1], hidden), *weights[:4])
        second = arguments.stored_weight("w2", w2_key, (count, hidden, inner), *weights[5:9])
        if "tensor" in (format.granularity, second.format.granularity):
            first, second = _by_channel(first), _by_channel(second)
        return x_format, first, second
    w13_scales = arguments.code_scales("w13_scales", w13_scales, "w13", format.dtype)
    w2_scales = arguments.code_scales("w2_scales", w2_scales, "w2", format.dtype)
    if w13_scales is not None and w2_scales is not None:
        w13_scales, w2_scales = _canonical_scales(w13, w2, w13_scales, w2_scales)
        if w13_scales.dim() == 3:
            x_format, format = FORMATS["fp8_block"], arguments.BY_SQUARE_BLOCK[format.dtype]
    return x_format, Operand(format, w13, w13_scales, hidden), Operand(format, w2, w2_scales, inner)


def _by_channel(weights: Operand) -> Operand:
    """The layer's kernels read a scale for each expert's channel, though they may all be one."""
    format, data, scales = weights[:3]
    if format.granularity != "tensor" or format.prepacked or scales is None:
        return weights
    return Operand(format.with_whole_rows(), data, scales.expand(data.shape[:2]), weights.k)


def _block_shape(weight: Tensor) -> tuple[int, int, int]:
    count, n, k = weight.shape
    return count, ceil_div(n, BLOCK), ceil_div(k, BLOCK)


def _channel_scales(scales: Tensor, weight: Tensor) -> Tensor | None:
    count, n, _ = weight.shape
    # [E, 1, N] is no form of a weight's scales, and may be the shape of its block scales.
    if scales.dim() == 3 and scales.shape[2] != 1:
        return None
    return arguments.channel_scales(scales, count, n)


def _canonical_scales(
    w13: Tensor, w2: Tensor, w13_scales: Tensor, w2_scales: Tensor
) -> tuple[Tensor, Tensor]:
    """A shape that fits both channel and block scales means the same, and follows the other's."""
    first, second = _channel_scales(w13_scales, w13), _channel_scales(w2_scales, w2)
    if first is not None and second is not None:
        return first, second
    w13_shape, w2_shape = _block_shape(w13), _block_shape(w2)
    if w13_scales.shape == w13_shape and w2_scales.shape == w2_shape:
        checks.dtype("w13", w13, checks.FP8, " when w13_scales and w2_scales are block scales")
        return w13_scales, w2_scales

    for name, weight, scales, view in (
        ("w13", w13, w13_scales, first),
        ("w2", w2, w2_scales, second),
    ):
        if view is None and scales.shape != _block_shape(weight):
            wanted = (
                f"shape ({len(weight)},), shape {tuple(weight.shape[:2])} for per-channel scales, "
                f"or shape {_block_shape(weight)} for FP8 block scales"
            )
            raise checks.bad_shape(f"{name}_scales", scales, wanted, **{name: weight})
    raise checks.half_block_scaled(
        ("w13_scales", w13_scales, w13_shape), ("w2_scales", w2_scales, w2_shape)
    )
