"""Products that take the largest tiles of both paths, with each layout and each kind of bias."""

import torch

import qgemm
from tests.support.operands import BF16, E4M3, FP16, FP32


def product(m, n, k, dtype, layout="rr", bias=(), out=None):
    """`layout` has a letter for each operand: row-major or column-major."""
    mat1, mat2 = (
        torch.empty(shape, dtype=dtype)
        if letter == "r"
        else torch.empty(shape[::-1], dtype=dtype).t()
        for shape, letter in zip(((m, k), (k, n)), layout, strict=True)
    )
    return qgemm.addmm(torch.empty(bias, dtype=out or dtype), mat1, mat2, beta=0.5, alpha=2)


def calls():
    return {
        "large": lambda: product(8192, 8192, 256, BF16, "rc", bias=(8192,)),
        "other_m": lambda: [product(m, 8192, 256, BF16, "rc", (8192,)) for m in (8185, 8191)],
        "full_bias": lambda: product(8192, 8192, 256, FP16, "cr", bias=(8192, 8192)),
        "untidy_bias": lambda: product(8192, 8200, 256, BF16, bias=(8192, 8200)),
        "one_wave": lambda: product(1024, 1024, 256, BF16, "rc", bias=(1024,)),
        "one_untidy_wave": lambda: product(1024, 1016, 256, BF16, bias=(1024, 1016)),
        "few_rows": lambda: product(8, 2048, 256, BF16, bias=(8, 1)),
        "odd_n": lambda: product(4096, 4099, 200, BF16, "rc", bias=(4099,)),
        "float32": lambda: product(4096, 4096, 256, FP32),
        "fp8": lambda: product(4096, 4096, 256, E4M3, "rc", (4096,), BF16),
        "fp8_decoded": lambda: product(4096, 4096, 256, E4M3, "cr"),
    }
