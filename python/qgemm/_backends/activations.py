"""The codes that an MoE layer's activations become: for each token, or each block of its row."""

import torch
from torch import Tensor

from qgemm._backends.protocol import ALIGNMENT, BLOCK, Projection, ceil_div
from qgemm._backends.rule import E4M3, INT8

RULES = {torch.int8: INT8, torch.float8_e4m3fn: E4M3}


def empty_codes(projection: Projection, m: int, k: int) -> tuple[Tensor, Tensor, int]:
    """Codes [m, k] for `projection`, their 2-D scales, and how many columns share one."""
    weight, scales, _ = projection
    dtype = torch.int8 if weight.dtype == torch.int8 else torch.float8_e4m3fn
    width = BLOCK if scales is not None and scales.dim() == 3 else k
    codes = weight.new_empty_strided((m, k), (k + -k % ALIGNMENT, 1), dtype=dtype)
    return codes, weight.new_empty((m, ceil_div(k, width)), dtype=torch.float32), width
