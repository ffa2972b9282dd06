"""The quantizers with a norm or a gate, under each kind of scale, and the router."""

import torch

import qgemm
from tests.support.operands import BF16, E4M3


def calls():
    x, scale = torch.empty(16, 8192, dtype=BF16), torch.ones(1)

    def norm(m):
        qgemm.rms_norm_quantize(x[:m], x[0], "fp8", residual=x[:m].clone())

    def vllm_norm():
        codes = x.new_empty(x.shape, dtype=E4M3)
        torch.ops.qgemm.fused_add_rms_norm_static_fp8_quant(codes, x, x.clone(), x[0], scale, 1e-6)

    return {
        "vllm_norm": vllm_norm,
        "norm": lambda: norm(16),
        "norm_static": lambda: qgemm.rms_norm_quantize(x[:, :1], x[0, :1], "int8", scale=scale),
        "gate_block": lambda: qgemm.gate_quantize(x, "fp8_block"),
        "gate_plain": lambda: torch.ops.qgemm._gate_quantize(x.half(), None, "gelu", None),
        "router": lambda: qgemm.fused_router(x, x, 4),
        "grouped_router": lambda: qgemm.fused_router(
            x[:, :160], None, 6, scoring="sigmoid", score_bias=x[0, :160], groups=8, topk_groups=3
        ),
        "other_m": lambda: [norm(m) for m in (1, 2, 15)],
    }
