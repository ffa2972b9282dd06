"""The codes that an MoE layer's activations become: for each token, or each block of its row."""

import torch
from torch import Tensor

from qgemm._backends.hopper.layouts import TMA_ALIGNMENT
from qgemm._backends.protocol import BLOCK, Projection, ceil_div
from qgemm._backends.rule import ScaleRule

RULES = {torch.int8: ScaleRule(-128.0, 127.0), torch.float8_e4m3fn: ScaleRule(-448.0, 448.0)}


def empty_codes(projection: Projection, m: int, k: int) -> tuple[Tensor, Tensor, int]:
    """Codes [m, k] for `projection`, their 2-D scales, and how many columns share one."""
    weight, scales, _ = projection
    dtype = torch.int8 if weight.dtype == torch.int8 else torch.float8_e4m3fn
    width = BLOCK if scales is not None and scales.dim() == 3 else k
    codes = weight.new_empty_strided((m, k), (k + -k % TMA_ALIGNMENT, 1), dtype=dtype)
    return codes, weight.new_empty((m, ceil_div(k, width)), dtype=torch.float32), width
