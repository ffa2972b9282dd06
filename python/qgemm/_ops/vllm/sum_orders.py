"""The orders in which vLLM 0.26's norm kernels add a row's squares. `x` is [tokens, K].

They are those of rows that start on 16 bytes, whatever the layout. Under batch invariance they are
those of a few tokens. csrc/torch/fused.cpp has the same for the calls that start in C++.
"""

import math

from torch import Tensor

from qgemm._core import invariance
from qgemm._core.problems import SumOrder


def static(x: Tensor, adds_residual: bool) -> SumOrder:
    tokens, k = x.shape
    threads = 1024 if invariance.planned(tokens) < 256 else 256
    if not adds_residual:
        return SumOrder(math.gcd(16 // x.itemsize, k), threads)
    if k % 8 or invariance.is_on():
        return SumOrder(1, threads)
    return SumOrder(8, threads, paired=True)


def per_token(x: Tensor) -> SumOrder:
    return SumOrder(1 if x.shape[1] % 4 else 4, 1024)


def per_block(x: Tensor) -> SumOrder:
    return per_token(x)._replace(threads=512 if invariance.planned(len(x)) <= 256 else 256)
