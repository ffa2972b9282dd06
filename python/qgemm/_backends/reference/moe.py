"""The MoE layer, as a sort and two grouped products with float32 results."""

import itertools

import torch
from torch import Tensor

from qgemm._backends.activations import RULES, empty_codes
from qgemm._backends.encodings import PACKED_E2M1, Operand
from qgemm._backends.protocol import SWIGLU_OAI_LIMIT, SWIGLU_OAI_SLOPE, Projection
from qgemm._backends.reference.grouped import grouped_mm
from qgemm._backends.reference.products import ACTIVATIONS, matmul
from qgemm._backends.reference.quantizers import quantize_tiles
from qgemm._backends.reference.routing import local_experts, sorted_choices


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
    count, topk = len(w13.weight), topk_ids.shape[1]
    choices, ends = sorted_choices(local_experts(topk_ids, expert_map, count), count)
    tokens, places = choices // topk, choices % topk
    total = x.new_zeros(x.shape, dtype=torch.float32)
    if len(choices):
        gate, up = _project(x[tokens], w13, ends).chunk(2, 1)
        down = _project(gated(gate, up, activation).to(x.dtype), w2, ends)
        down *= topk_weights[tokens, places, None]
        for place in range(topk):
            total[tokens[places == place]] += down[places == place]
    out.copy_(total)


def _project(x: Tensor, projection: Projection, ends: Tensor) -> Tensor:
    weight, scales, bias = projection
    out = x.new_empty((len(x), weight.shape[1]), dtype=torch.float32)
    if weight.dtype == PACKED_E2M1 and scales is not None:
        for expert, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
            if start < end:
                tokens = Operand(x[start:end], str(x.dtype).removeprefix("torch."))
                weights = Operand(weight[expert], "e2m1", scales[expert], "mx")
                addend = None if bias is None else bias[expert]
                matmul(out[start:end], tokens, weights, x.shape[1], addend, False)
        return out
    a, a_scales = x, None
    if scales is not None:
        a, a_scales, width = empty_codes(projection, *x.shape)
        quantize_tiles(a, a_scales, x, (1, width), RULES[a.dtype], None, None)
        a_scales, scales = (a_scales, scales.mT) if scales.dim() == 3 else (a_scales[:, 0], scales)
    grouped_mm(out, a, weight.mT, a_scales, scales, ends, bias)
    return out


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if activation != "swiglu_oai":
        return ACTIVATIONS[activation](gate) * up
    gate, up = gate.clamp(max=SWIGLU_OAI_LIMIT), up.clamp(-SWIGLU_OAI_LIMIT, SWIGLU_OAI_LIMIT)
    return gate * torch.sigmoid(SWIGLU_OAI_SLOPE * gate) * (up + 1)
