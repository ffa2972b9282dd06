"""The gradients of `fused_moe`. Its hidden units are computed again, and nothing else is kept.

Each choice is a row, and rows are sorted by expert. Those that name no local expert come last,
where grouped GEMMs give zeros.
"""

import torch
from torch import Tensor

from qgemm._core.epilogue import ExpertGate
from qgemm._core.formats import Format
from qgemm._core.operand import Operand
from qgemm._core.problems import is_w8a8
from qgemm._ops.autograd import Call, Wanted, through
from qgemm._ops.decoded_gemm import decoded_gemm, dgrad
from qgemm._ops.gemm import gemm, sum_each_group, wgrad
from qgemm._ops.quantize import quantize_rows


def gradients(
    call: Call,
    grad: Tensor,
    wanted: Wanted,
    gate: ExpertGate,
    x_format: Format | None,
    w13: Operand,
    w2: Operand,
) -> dict[str, Tensor]:
    x, count, (tokens, topk) = call.x, w13.data.shape[0], call.topk_ids.shape
    if not (count and topk and grad.numel()):
        return {name: grad.new_zeros(shape) for name, shape in wanted.items()}
    experts, order = _local_experts(call.topk_ids.flatten(), call.expert_map, count).sort(
        stable=True
    )
    offsets = torch.searchsorted(experts, torch.arange(count, device=x.device), right=True)
    token, unsort, is_local = order // topk, order.argsort(), experts < count

    def quantized(rows: Tensor) -> Operand:
        return quantize_rows(rows, x_format, "up", False) if x_format else Operand.plain(rows)

    def of_experts(bias: Tensor) -> Tensor:
        return bias[experts.clamp(max=count - 1)].float()

    def by_expert(left: Tensor, right: Tensor) -> Tensor:
        columns = Operand.plain(left.to(x.dtype).t()), Operand.plain(right.to(x.dtype).t())
        return wgrad(*columns, tokens * topk, offsets, x.dtype)

    with torch.enable_grad():
        rows = x[token]
        if x_format is not None and is_w8a8(x_format, w13.format):
            both = gemm(quantized(rows), w13, torch.float32, None, offsets)
        else:
            both = decoded_gemm(quantized(rows).dequantize(x.dtype), w13, offsets)
        weights = torch.where(is_local, call.topk_weights.flatten()[order], 0).float()[:, None]
        before, after = (weights, 1) if call.weighted_inputs else (1, weights)
        unweighted = both if call.weighted_inputs else None
        both = both if unweighted is None else both * before
        if call.w13_bias is not None:
            both = both + of_experts(call.w13_bias)
    hidden = gate(both)
    d_rows = grad[token]
    d_hidden = dgrad(d_rows, w2, offsets)  # before the router's weights

    found = {}
    if wanted.keys() & {"x", "w13", "w13_bias"} or unweighted is not None:
        d_both = through(gate.__call__, both, d_hidden * after)
    if "topk_weights" in wanted and unweighted is not None:
        found["topk_weights"] = torch.where(is_local, (d_both * unweighted).sum(1), 0)[unsort]
    elif "topk_weights" in wanted:
        dots = (d_hidden * quantized(hidden).dequantize()).sum(1)
        if call.w2_bias is not None:
            dots = dots + (d_rows * of_experts(call.w2_bias)).sum(1)
        found["topk_weights"] = torch.where(is_local, dots, 0)[unsort]
    if "w2_bias" in wanted:
        found["w2_bias"] = sum_each_group(d_rows.float() * after, offsets)
    if "w2" in wanted:
        found["w2"] = by_expert(d_rows * after, hidden)
    if "w13_bias" in wanted:
        found["w13_bias"] = sum_each_group(d_both, offsets)
    if unweighted is not None:
        d_both = d_both * before
    if "w13" in wanted:
        found["w13"] = by_expert(d_both, rows)
    if "x" in wanted:
        found["x"] = dgrad(d_both.to(x.dtype), w13, offsets)[unsort].view(tokens, topk, -1).sum(1)
    return found


def _local_experts(ids: Tensor, expert_map: Tensor | None, count: int) -> Tensor:
    """Each choice's index in the weights, or `count` if it has none."""

    def within(indices: Tensor, size: int) -> Tensor:
        return torch.where((indices >= 0) & (indices < size), indices.long(), size)

    if expert_map is not None:
        ids = torch.cat((expert_map, expert_map.new_full((1,), -1)))[within(ids, len(expert_map))]
    return within(ids, count)
