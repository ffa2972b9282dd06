"""The public products over experts: `grouped_mm` on sorted rows, and the `fused_moe` layer."""

import torch
from torch import Tensor

from qgemm import _ops


def grouped_mm(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor | None = None,
    b_scales: Tensor | None = None,
    *,
    offsets: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply each group of rows of `a` by its own matrix of `b`. Rows in no group are zero.

    Args:
        a: FP8 or INT8 codes, or bfloat16 or float16 values, [M, K], sorted by group.
        b: The same kind, [E, K, N]. `weights.mT` needs no copy.
        a_scales: One element, [M] or [M, 1]; or [M, ceil(K/128)] for FP8 block scales. None for
            16-bit operands.
        b_scales: [E], [E, N] or [E, 1, N]; or [E, ceil(K/128), ceil(N/128)]; or None.
        offsets: int32 or int64, [E]: the row before which each group ends.
        bias: [E, N], of any float dtype.
        out_dtype: bfloat16, float16 or float32. `out`, if given, keeps its own dtype.
        out: Where to write the result, [M, N].
    """
    if out is None:
        return _ops.GROUPED_MM(out_dtype, a, b, a_scales, b_scales, offsets, bias)
    _ops.GROUPED_MM_OUT(out, a, b, a_scales, b_scales, offsets, bias)
    return out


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
    weights = (w13, w2, w13_scales, w2_scales, w13_bias, w2_bias)
    return _ops.FUSED_MOE(x, *weights, topk_weights, topk_ids, expert_map, activation)
