"""`fused_moe`, and the op under `qgemm.nn.Experts`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks, limits
from qgemm._core.epilogue import GATED_ACTIVATIONS
from qgemm._core.formats import ALL_SCHEMES, BLOCK, FORMATS, PLAIN, SCHEMES, Format, Scheme
from qgemm._core.operand import Operand
from qgemm._core.problems import Moe, is_w8a8
from qgemm._core.sizes import ceil_div
from qgemm._ops import arguments, moe_backward
from qgemm._ops.autograd import Call, Gradient, Wanted
from qgemm._ops.library import op

# The scheme that `fused_moe` takes weights of each dtype to have.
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
_SCHEMES = ALL_SCHEMES | {scheme.name: scheme for scheme in _BY_DTYPE.values()}


def fused_moe(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_scales: Tensor | None,
    w2_scales: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
) -> Tensor:
    """A mixture-of-experts layer after its router. With e = topk_ids[t, j]:

        gate, up = (x[t] @ w13[e].T + w13_bias[e]).chunk(2)
        out[t] = sum over j of topk_weights[t, j] * ((act(gate) * up) @ w2[e].T + w2_bias[e])

    It has gradients for `x`, straight through the quantizing, and for `topk_weights`, the biases
    and 16-bit weights.

    Args:
        x: bfloat16 or float16 activations, [T, H]. The result has their shape and dtype.
        w13: FP8 or INT8 codes, or values of the dtype of `x`, [E, 2I, H]: gate rows, then up rows.
            MXFP4 codes are uint8, two a byte, which halves the last size.
        w2: The same dtype, [E, H, I].
        w13_scales: With N and K that weight's last two sizes: [E], [E, N] or [E, N, 1]; or
            [E, ceil(N/128), ceil(K/128)] for FP8 block scales. None for 16-bit weights. MXFP4
            has uint8 or float8_e8m0fnu scales, [E, N, ceil(K/32)].
        w2_scales: The same for `w2`. Both hold block scales, or neither does.
        topk_weights: The router's weight for each choice, [T, topk].
        topk_ids: int32 or int64, [T, topk]. A choice that names no local expert adds nothing.
        activation: "silu", "gelu", "gelu_tanh" or "swiglu_oai".
        expert_map: int32 or int64: each id's index in the weights, or -1 if it is not among them.
        w13_bias: [E, 2I], of any float dtype.
        w2_bias: [E, H].
    """
    checks.tensor("w13", w13)
    if w13.dtype not in _BY_DTYPE:
        checks.dtype("w13", w13, tuple(_BY_DTYPE))
    weights = (w13, w2, w13_scales, w2_scales, w13_bias, w2_bias, _BY_DTYPE[w13.dtype].name)
    return _FUSED_MOE(x, *weights, topk_weights, topk_ids, expert_map, activation)


def scheme_moe(
    x: Tensor,
    scheme: Scheme,
    w13: Mapping[str, Any],
    w2: Mapping[str, Any],
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str,
) -> Tensor:
    """`fused_moe` for weights in `scheme`, whose parts are named as in `_core.parts`."""
    weights = w13["weight"], w2["weight"], w13["weight_scale"], w2["weight_scale"]
    routing = topk_weights, topk_ids, None
    return _FUSED_MOE(x, *weights, w13_bias, w2_bias, scheme.name, *routing, activation)


def _empty_result(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _floats(call: Call) -> tuple[str, ...]:
    weights = ("w13", "w2") if call.w13_scales is None else ()
    return "x", "topk_weights", "w13_bias", "w2_bias", *weights


def _backward(call: Call, grad: Tensor, wanted: Wanted) -> dict[str, Tensor]:
    weights = call.w13, call.w2, call.w13_scales, call.w2_scales
    operands = _operands(_SCHEMES[call.scheme], *weights, call.x.shape[1], call.w13.shape[1] // 2)
    return moe_backward.gradients(call, grad, wanted, *operands)


@op(
    "_fused_moe(Tensor x, Tensor w13, Tensor w2, Tensor? w13_scales, Tensor? w2_scales, "
    "Tensor? w13_bias, Tensor? w2_bias, str scheme, Tensor topk_weights, Tensor topk_ids, "
    "Tensor? expert_map, str activation) -> Tensor",
    fake=_empty_result,
    gradient=Gradient(_floats, _backward),
)
def _fused_moe(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_scales: Tensor | None,
    w2_scales: Tensor | None,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    name: str,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    activation: str,
) -> Tensor:
    scheme = _SCHEMES[name]
    count, hidden, inner = _checked_sizes(x, w13, w2, scheme)
    choices = arguments.choices(topk_ids)
    _check_routing(x, topk_weights, topk_ids, expert_map)
    limits.result("topk_ids", choices, "w13", 2 * inner)
    limits.result("topk_ids", choices, "w2", hidden)
    checks.one_of("activation", activation, GATED_ACTIVATIONS)
    x_format, first, second = _operands(scheme, w13, w2, w13_scales, w2_scales, hidden, inner)
    w13_bias = arguments.group_bias("w13_bias", w13_bias, count, 2 * inner)
    w2_bias = arguments.group_bias("w2_bias", w2_bias, count, hidden)

    dispatcher = _backends.select("fused_moe", x.device)
    if not (count and hidden and choices and (expert_map is None or expert_map.numel())):
        return x.new_zeros(x.shape)
    if not inner:
        # Only w2_bias is left, as it is after one hidden unit whose weights are zero.
        x_format, w13_bias = None, None
        first = Operand.plain(x.new_zeros(count, 2, hidden))
        second = Operand.plain(x.new_zeros(count, hidden, 1))
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    routing = arguments.float32(topk_weights), topk_ids, expert_map
    dispatcher.run(Moe(out, x, x_format, first, second, w13_bias, w2_bias, activation, *routing))
    return out


_FUSED_MOE = torch.ops.qgemm._fused_moe.default


def _checked_sizes(x: Tensor, w13: Tensor, w2: Tensor, scheme: Scheme) -> tuple[int, int, int]:
    """E, H and I."""
    checks.dtype("x", x, checks.HALVES)
    format = scheme.weight
    checks.dtype("w13", w13, (x.dtype if format.granularity is None else format.dtype,))
    checks.dtype("w2", w2, (w13.dtype,), ", to match w13")
    count, rows, hidden = arguments.stack_sizes("w13", w13, "(E, 2I, H)")
    if rows % 2:
        raise checks.bad_shape("w13", w13, "shape (E, 2I, H): as many up rows as gate rows")
    inner = rows // 2
    stored, note = format.width(inner), ""
    if format.element.bits == 4:
        note = f", with two {format.name.upper()} codes in a byte"
        hidden *= 2
        if hidden and w2.shape[1:2] == (hidden - 1,):  # each row of w13 has a spare nibble
            hidden -= 1
    if w2.shape != (count, hidden, stored):
        raise checks.bad_shape("w2", w2, f"shape {(count, hidden, stored)}{note}", w13=w13)
    if x.dim() != 2 or x.shape[1] != hidden:
        raise checks.bad_shape("x", x, f"shape (T, {hidden})", w13=w13)
    limits.matrix("x", x.shape)
    if scheme.activation is not None and scheme.activation.element.is_integer:
        limits.int8_sum("w13", hidden)
        limits.int8_sum("w2", inner)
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


def _operands(
    scheme: Scheme,
    w13: Tensor,
    w2: Tensor,
    w13_scales: Tensor | None,
    w2_scales: Tensor | None,
    hidden: int,
    inner: int,
) -> tuple[Format | None, Operand, Operand]:
    """The format of each GEMM's input, and the two weights."""
    x_format, format, count = scheme.activation, scheme.weight, w13.shape[0]
    if format.granularity is not None and not (x_format and is_w8a8(x_format, format)):
        stored = arguments.stored_weight
        first = stored("w13", w13, "w13_scales", w13_scales, format, (count, 2 * inner, hidden))
        return (
            x_format,
            first,
            stored("w2", w2, "w2_scales", w2_scales, format, (count, hidden, inner)),
        )
    w13_scales = arguments.code_scales("w13_scales", w13_scales, "w13", format.dtype)
    w2_scales = arguments.code_scales("w2_scales", w2_scales, "w2", format.dtype)
    if w13_scales is not None and w2_scales is not None:
        w13_scales, w2_scales = _canonical_scales(w13, w2, w13_scales, w2_scales, format)
        if format.block is None and w13_scales.dim() == 3:
            x_format, format = FORMATS["fp8_block"], arguments.BY_SQUARE_BLOCK[format.dtype]
    return x_format, Operand(format, w13, w13_scales, hidden), Operand(format, w2, w2_scales, inner)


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
    w13: Tensor, w2: Tensor, w13_scales: Tensor, w2_scales: Tensor, format: Format
) -> tuple[Tensor, Tensor]:
    """A shape that fits both channel and block scales means the same, and follows the other's."""
    first = second = None
    if format.block is None:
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
