"""The dense products and the quantizers."""

import torch

import qgemm


def calls():
    """Calls that between them take every compile-time branch of every kernel."""
    x, bias = torch.ones(256, 256, dtype=torch.bfloat16), torch.ones(256)
    fp8, e5m2, int8 = (x.to(t) for t in (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8))
    one, zero, blocks = torch.ones(1), torch.zeros(1, dtype=torch.int32), torch.ones(2, 2)
    ops, scales = torch.ops.qgemm, torch.empty(256, 2)
    return {
        "tokens": lambda: qgemm.linear(x, fp8, bias, bias, activation="relu"),
        "blocks": lambda: qgemm.linear(x, fp8, blocks),
        "zero_points": lambda: qgemm.linear(x[:8], int8, one, activation="gelu", asymmetric=True),
        "static": lambda: qgemm.linear(
            x[:8], int8, one, activation="silu", input_scale=one, input_zero_point=zero
        ),
        "promoted": lambda: qgemm.scaled_mm(
            e5m2, fp8.t(), one, one, activation="gelu_tanh", fast_accum=False
        ),
        "square": lambda: qgemm.quantize(x, "fp8_block", block=(128, 128)),
        "tensor": lambda: qgemm.quantize(x, "fp8_e5m2", axis=None),
        "tiled": lambda: ops.static_scaled_fp8_quant(fp8, x, blocks),
        "bounded": lambda: ops.dynamic_per_token_scaled_fp8_quant(fp8, x, bias, one),
        "ue8m0": lambda: ops.per_token_group_fp8_quant(x, fp8, scales, 128, 0, -448, 448, True),
        "other_m": lambda: [
            qgemm.linear(x[:m], fp8, blocks) for m in (65, 127, 128, 129, 144, 255)
        ],
    }
