"""Products and quantizers that between them take every tiling and compile-time branch."""

import torch

import qgemm
from tests.kernels.triton.forced_tiling import forced_tiling
from tests.support.operands import BF16, E4M3, E5M2, INT8


def calls():
    x, bias = torch.ones(256, 256, dtype=BF16), torch.ones(256)
    fp8, e5m2, int8 = (x.to(dtype) for dtype in (E4M3, E5M2, INT8))
    one, zero, blocks = torch.ones(1), torch.zeros(1, dtype=torch.int32), torch.ones(2, 2)
    long = torch.empty(256, 4096, dtype=E4M3)
    ops, scales = torch.ops.qgemm, torch.empty(256, 2)

    @forced_tiling(0)
    def few_tokens(m=16):
        qgemm.linear(x[:m], fp8, bias, bias, activation="relu")

    @forced_tiling(1, parts=2)
    def zero_points(m=64):
        qgemm.linear(x[:m], int8, one, activation="gelu", asymmetric=True)

    @forced_tiling(2)
    def promoted():
        a, b = e5m2[:, :240], fp8[:, :240].t()
        qgemm.scaled_mm(a, b, one, one, activation="gelu_tanh", fast_accum=False)

    @forced_tiling(3)
    def many_blocks(m=256):
        qgemm.linear(x[:m], fp8, blocks)

    @forced_tiling(0)
    def few_blocks():
        qgemm.linear(x[:16], fp8, blocks)

    @forced_tiling(4)
    def many_tokens():
        qgemm.scaled_mm(fp8, fp8.t(), one, one)

    @forced_tiling(4)
    def static():
        qgemm.linear(x, int8, one, activation="silu", input_scale=one, input_zero_point=zero)

    @forced_tiling(4)
    def residual():
        qgemm.scaled_mm(fp8, fp8.t(), one, one, row_bias=bias, residual=x.float())

    @forced_tiling(1, parts=2)
    def to_fp8():
        qgemm.scaled_mm(fp8, fp8.t(), one, one, E4M3, residual=x, out_scale=one)

    def batch():
        a, b = long.expand(2, -1, -1), long.t().expand(2, -1, -1)
        qgemm.scaled_mm(a, b, one, one, E5M2, bias, residual=x.expand(2, -1, -1), out_scale=one)
        qgemm.scaled_mm(int8[None, :16], int8.t()[None], out_dtype=torch.int32)

    def masked():
        a, b = fp8[None], fp8.t()[None]
        qgemm.grouped_mm(a, b, scales[None], blocks[None], counts=zero)

    products = (few_tokens, zero_points, promoted, many_blocks, few_blocks, many_tokens, static)
    products += (residual, to_fp8, batch, masked)
    resized = (few_tokens, zero_points, many_blocks)
    return {call.__name__: call for call in products} | {
        "other_m": lambda: [call(m) for call in resized for m in (1, 2, 17, 128, 255)],
        "roomy_tiles": lambda: [
            forced_tiling(index)(qgemm.linear)(x, weight, scale)
            for index in (5, 6, 7)
            for weight, scale in ((fp8, one), (fp8, blocks))
        ],
        "long_narrow": forced_tiling(0)(lambda: qgemm.scaled_mm(long, long.t(), one, one)),
        "long_square": forced_tiling(3)(lambda: qgemm.scaled_mm(long, long.t(), one, one)),
        "long_wide": forced_tiling(4)(lambda: qgemm.scaled_mm(long, long.t(), one, one, bias=bias)),
        "square": lambda: qgemm.quantize(x, "fp8_block", block=(128, 128)),
        "tensor": lambda: qgemm.quantize(x, "fp8_e5m2", axis=None),
        "tiled": lambda: ops.static_scaled_fp8_quant(fp8, x, blocks),
        "bounded": lambda: ops.dynamic_per_token_scaled_fp8_quant(fp8, x, bias, one),
        "ue8m0": lambda: ops.per_token_group_fp8_quant(x, fp8, scales, 128, 0, -448, 448, True),
    }
