"""Grouped products and the MoE layer on the native kernels. Triton takes what they cannot."""

import torch
from torch import Tensor

from qgemm import _trace
from qgemm._backends.encodings import PACKED_E2M1
from qgemm._backends.hopper import layouts, mixed, portable
from qgemm._backends.protocol import Projection

# As csrc/plan/plan.h and the headers in csrc/kernels/moe have them.
_MOST_GROUPS = 4096
_MOST_TOPK = 128
_LONGEST_ROW = 32768
_DIRECT, _FIRST_GATHERS, _FIRST_GATES = 1, 2, 4


def grouped_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor | None,
    b_scales: Tensor | None,
    ends: Tensor,
    bias: Tensor | None,
) -> None:
    if reason := _obstacle(a.dtype, b.mT):
        return portable.backend(reason).grouped_mm(out, a, b, a_scales, b_scales, ends, bias)
    assert b_scales is not None
    scales = b_scales.mT if b_scales.dim() == 3 else b_scales
    return _multiply(out, a, b.mT, a_scales, scales, ends, None, bias)


def problems_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    starts: Tensor,
    problem_sizes: Tensor,
) -> None:
    reason = _obstacle(a.dtype, b.mT)
    # Wrong sizes may give every group all the rows, and the kernel counts its tiles in an int.
    if len(b) * (out.shape[0] // 16 + 1) * (out.shape[1] // 64 + 1) >= 2**31:
        reason = "the native kernel might have too many tiles to count"
    if reason:
        arguments = (out, a, b, a_scales, b_scales, starts, problem_sizes)
        return portable.backend(reason).problems_mm(*arguments)
    return _multiply(out, a, b.mT, a_scales, b_scales, starts, problem_sizes.contiguous(), None)


def fused_moe(
    out: Tensor,
    x: Tensor,
    w13: Projection,
    w2: Projection,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    activation: str,
) -> None:
    if w13.weight.dtype == PACKED_E2M1:
        mixed.fused_moe(out, x, w13, w2, topk_weights, topk_ids, expert_map, activation)
        return
    count, hidden, inner = w2.weight.shape
    reason = _obstacle(w13.weight.dtype, w13.weight) or _obstacle(w2.weight.dtype, w2.weight)
    if hidden % 8 or inner % 8 or max(hidden, inner) > _LONGEST_ROW:
        reason = f"the native kernels need H and I to be multiples of 8, up to {_LONGEST_ROW}"
    if topk_ids.shape[1] > _MOST_TOPK:
        reason = f"the native kernels take at most {_MOST_TOPK} experts a token"
    if reason:
        routing = (topk_weights, topk_ids, expert_map)
        portable.backend(reason).fused_moe(out, x, w13, w2, *routing, activation)
        return

    ops = torch.ops.qgemm_hopper
    size = ops.moe_workspace.default(topk_ids.numel(), count, hidden, inner)
    workspace = x.new_empty(size, dtype=torch.uint8)
    routing = (topk_weights.contiguous(), topk_ids.contiguous(), expert_map)
    x = layouts.for_packets(x)
    route = ops.fused_moe.default(out, workspace, x, *w13, *w2, *routing, mixed.GATES[activation])
    if _trace.active():
        for kernel in _layer_kernels(route, activation):
            _trace.kernel(kernel)


def _layer_kernels(route: int, activation: str) -> list[str]:
    if route & _DIRECT:
        return [
            f"direct_moe, up: quantize, multiply, then {activation}",
            "direct_moe, down: quantize, multiply, and sum by the router's weights",
        ]
    first, second = (torch.ops.qgemm_hopper.last_plan(before) for before in (True, False))
    gathers, gates = route & _FIRST_GATHERS, route & _FIRST_GATES
    return [
        "scatter: sort the choices, and quantize each token"
        + ("" if gathers else " into its experts' rows"),
        first + (", gathering" if gathers else "") + (f", then {activation}" if gates else ""),
        "gate: quantize" if gates else f"gate: {activation}, then quantize",
        second,
        "combine: sum each token's rows by the router's weights",
    ]


def _obstacle(tokens_dtype: torch.dtype, weights: Tensor) -> str | None:
    """Why the kernel cannot multiply by [E, N, K] `weights`, which are too large to copy."""
    if tokens_dtype != weights.dtype or tokens_dtype not in (torch.float8_e4m3fn, torch.int8):
        return "the native grouped kernels take only E4M3 and INT8"
    if weights.shape[0] > _MOST_GROUPS:
        return f"the native kernels take at most {_MOST_GROUPS} groups"
    if not weights.shape[2] or not layouts.stack_suits_tma(weights):
        return "the weights' rows are not dense runs of K that start on 16 bytes"
    return None


def _multiply(
    out: Tensor,
    a: Tensor,
    weights: Tensor,
    a_scales: Tensor | None,
    scales: Tensor,
    bounds: Tensor,
    problem_sizes: Tensor | None,
    bias: Tensor | None,
) -> None:
    target = layouts.writable(out)
    if target is not out and problem_sizes is not None:
        target.copy_(out)  # for the rows in no group
    a = layouts.for_tma(a, k_axis=1)
    torch.ops.qgemm_hopper.grouped_mm.default(
        target, a, weights, a_scales, scales, bounds, problem_sizes, bias
    )
    if _trace.active():
        _trace.kernel(torch.ops.qgemm_hopper.last_plan())
    if target is not out:
        out.copy_(target)
