"""The MoE layer with MXFP4 experts, in its lowest and its highest tile."""

import torch

import qgemm


def layer(tokens, dtype=torch.bfloat16, **options):
    count, hidden, inner = 8, 2880, 2880
    shapes = [(count, 2 * inner, hidden), (count, hidden, inner)]
    parts = [
        torch.empty(count, n, k // values, dtype=torch.uint8)
        for values in (2, 32)
        for _, n, k in shapes
    ]
    x, ids = torch.empty(tokens, hidden, dtype=dtype), torch.empty(tokens, 2, dtype=torch.int32)
    qgemm.fused_moe(x, *parts, ids.float(), ids, w2_bias=torch.empty(count, hidden), **options)


def calls():
    return {
        "one_token": lambda: layer(1, activation="swiglu_oai"),
        "many_tokens": lambda: layer(512, torch.float16),
        "other_m": lambda: [layer(m, torch.float16) for m in (81, 255)],
    }
