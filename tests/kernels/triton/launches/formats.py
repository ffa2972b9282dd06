"""Quantizers and mixed products that between them take every kind of scale, code and tile."""

import torch

import qgemm
from tests.support.format_cases import draw_operand
from tests.support.operands import BF16, Draw


def calls():
    x = torch.empty(256, 256, dtype=BF16)

    def product(a, b, m, n=4096, k=256, accumulate=False):
        a, b = draw_operand(a, m, k, Draw()), draw_operand(b, n, k, Draw()).t()
        out = torch.empty(m, n) if accumulate else None
        qgemm.matmul(a, b, bias=torch.empty(n), out=out, accumulate=accumulate)

    return {
        "mxfp8": lambda: qgemm.quantize(x, "mxfp8_e4m3"),
        "dual_mxfp4": lambda: qgemm.quantize_dual(x, "mxfp4"),
        "dual_block": lambda: qgemm.quantize_dual(x, "fp8_block"),
        "dual_square": lambda: qgemm.quantize_dual(x.float(), "fp8_block", block=(128, 128)),
        "hifloat8": lambda: qgemm.quantize(x, "hifloat8", axis=0),
        "one_token": lambda: product("bf16", "mxfp4", 1),
        "few_tokens": lambda: product("bf16", "mxfp4", 16),
        "some_tokens": lambda: product("hifloat8", "int8", 64),
        "many_tokens": lambda: product("fp16", "mxfp8_e4m3", 16384, n=256),
        "decoded": lambda: product("hifloat8", "mxfp4", 8192, accumulate=True),
        "gradient": lambda: product("fp8_block", "fp8_block", 2048, accumulate=True),
        "other_m": lambda: [
            (qgemm.quantize_dual(x[:m], "mxfp4"), product("bf16", "mxfp4", m)) for m in (2, 8, 15)
        ],
    }
