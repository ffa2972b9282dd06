"""How an MoE layer's activations are quantized, for the backends that do it by their quantizers."""

from collections.abc import Callable

import torch
from torch import Tensor

from qgemm._backends.protocol import BLOCK, Projection, ceil_div
from qgemm._backends.rule import ScaleRule

_ROW_ALIGNMENT = 16  # bytes
RULES = {torch.int8: ScaleRule(-128.0, 127.0), torch.float8_e4m3fn: ScaleRule(-448.0, 448.0)}


def code_dtype(weight: Tensor) -> torch.dtype:
    """The codes that multiply `weight`."""
    return torch.int8 if weight.dtype == torch.int8 else torch.float8_e4m3fn


def aligned_rows(m: int, k: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An empty matrix whose rows each start on 16 bytes."""
    return torch.empty_strided((m, k), (k + -k % _ROW_ALIGNMENT, 1), dtype=dtype, device=device)


def quantized_for(
    projection: Projection, x: Tensor, quantize_tiles: Callable[..., None]
) -> tuple[Tensor, Tensor | None]:
    """The `a` and `a_scales` of a grouped product of `x` and `projection`."""
    if projection.scales is None:
        return x, None
    (m, k), blocks = x.shape, projection.scales.dim() == 3
    codes = aligned_rows(m, k, code_dtype(projection.weight), x.device)
    scales = x.new_empty((m, ceil_div(k, BLOCK) if blocks else 1), dtype=torch.float32)
    quantize_tiles(codes, scales, x, (1, BLOCK if blocks else k), RULES[codes.dtype], None, None)
    return codes, scales if blocks else scales.view(m)
