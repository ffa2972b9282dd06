"""The private op under `qgemm.fused_moe`."""

from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._backends.encodings import PACKED_E2M1
from qgemm._backends.protocol import BLOCK, Projection, ceil_div
from qgemm._ops import checks, epilogue, limits, stacks
from qgemm._ops.library import op

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swiglu_oai")


def _empty_result(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@op(
    "_fused_moe(Tensor x, Tensor w13, Tensor w2, Tensor? w13_scales, Tensor? w2_scales, "
    "Tensor? w13_bias, Tensor? w2_bias, Tensor topk_weights, Tensor topk_ids, "
    "Tensor? expert_map, str activation) -> Tensor",
    fake=_empty_result,
)
def fused_moe(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_scales: Tensor | None,
    w2_scales: Tensor | None,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    activation: str,
) -> Tensor:
    count, hidden, inner = _checked_sizes(x, w13, w2)
    choices = stacks.choices(topk_ids)
    _check_routing(x, topk_weights, topk_ids, expert_map)
    limits.result("topk_ids", choices, "w13", 2 * inner)
    limits.result("topk_ids", choices, "w2", hidden)
    checks.one_of("activation", activation, ACTIVATIONS)
    if w13.dtype == PACKED_E2M1:
        w13_scales = stacks.mx_scales("w13", w13, w13_scales, hidden)
        w2_scales = stacks.mx_scales("w2", w2, w2_scales, inner)
    else:
        w13_scales = stacks.scales("w13_scales", w13_scales, "w13", w13.dtype)
        w2_scales = stacks.scales("w2_scales", w2_scales, "w2", w2.dtype)
        if w13_scales is not None and w2_scales is not None:
            w13_scales, w2_scales = _canonical_scales(w13, w2, w13_scales, w2_scales)
    first = Projection(w13, w13_scales, stacks.bias("w13_bias", w13_bias, count, 2 * inner))
    second = Projection(w2, w2_scales, stacks.bias("w2_bias", w2_bias, count, hidden))

    backend = _backends.select("fused_moe", x.device)
    if not (count and hidden and choices and (expert_map is None or expert_map.numel())):
        return x.new_zeros(x.shape)
    if not inner:
        # Only w2_bias is left, as it is after one hidden unit whose weights are zero.
        first = Projection(x.new_zeros(count, 2, hidden), None, None)
        second = Projection(x.new_zeros(count, hidden, 1), None, second.bias)
    out = _empty_result(x)
    routing = (epilogue.float32(topk_weights), topk_ids, expert_map)
    backend.fused_moe(out, x, first, second, *routing, activation)
    return out


def _checked_sizes(x: Tensor, w13: Tensor, w2: Tensor) -> tuple[int, int, int]:
    """E, H and I."""
    checks.dtype("x", x, checks.HALVES)
    checks.dtype("w13", w13, (*checks.CODES, PACKED_E2M1, x.dtype))
    checks.dtype("w2", w2, (w13.dtype,), ", to match w13")
    count, rows, hidden = stacks.sizes("w13", w13, "(E, 2I, H)")
    if rows % 2:
        raise checks.bad_shape("w13", w13, "shape (E, 2I, H): as many up rows as gate rows")
    inner = rows // 2
    stored, note = inner, ""
    if w13.dtype == PACKED_E2M1:
        stored, note = ceil_div(inner, 2), ", with two MXFP4 codes in a byte"
        hidden *= 2
        if hidden and w2.shape[1:2] == (hidden - 1,):  # each row of w13 has a spare nibble
            hidden -= 1
    if w2.shape != (count, hidden, stored):
        raise checks.bad_shape("w2", w2, f"shape {(count, hidden, stored)}{note}", w13=w13)
    if x.dim() != 2 or x.shape[1] != hidden:
        raise checks.bad_shape("x", x, f"shape (T, {hidden})", w13=w13)
    limits.matrix("x", x.shape)
    if w13.dtype == torch.int8:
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
        checks.dtype("expert_map", expert_map, stacks.INDICES)
        if expert_map.dim() != 1:
            raise checks.bad_shape("expert_map", expert_map, "rank 1: an entry for each id")
        limits.experts("expert_map", expert_map.shape[0])


def _block_shape(weight: Tensor) -> tuple[int, int, int]:
    count, n, k = weight.shape
    return count, ceil_div(n, BLOCK), ceil_div(k, BLOCK)


def _channel_scales(scales: Tensor, weight: Tensor) -> Tensor | None:
    count, n, _ = weight.shape
    # [E, 1, N] is no form of a weight's scales, and may be the shape of its block scales.
    if scales.dim() == 3 and scales.shape[2] != 1:
        return None
    return stacks.channel_scales(scales, count, n)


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
