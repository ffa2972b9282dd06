"""Sparse products of each kind of operand, in the smallest and the largest tiles."""

import torch

from tests.kernels.triton.forced_tiling import forced_tiling
from tests.support.operands import BF16, E4M3, FP16, INT8


def calls():
    one, bias = torch.ones(1), torch.ones(256)

    def product(dtype, tiling, parts=1):
        @forced_tiling(tiling, parts)
        def call(m=256):
            x, out = torch.zeros(256, 256).to(dtype), torch.empty(m, 256, dtype=BF16)
            weight = torch.ops.qgemm.cutlass_sparse_compress(x)
            torch.ops.qgemm.cutlass_scaled_sparse_mm(out, x[:m], *weight, one, one, bias)

        return call

    products = {
        "few_tokens": product(INT8, 0, parts=2),
        "some_tokens": product(FP16, 2),
        "many_tokens": product(E4M3, 3),
        "many_halves": product(BF16, 3),
    }
    return products | {"other_m": lambda: [call(m) for call in products.values() for m in (1, 17)]}
