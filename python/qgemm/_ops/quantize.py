"""The private op under `qgemm.quantize`. Its scales are shared along the last axis."""

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._backends.protocol import ceil_div
from qgemm._ops import checks
from qgemm._ops.formats import FORMATS
from qgemm._ops.library import op


def _empty_results(
    x: Tensor, format: str, per_tensor: bool, block: list[int] | None
) -> tuple[Tensor, Tensor]:
    shape = list(x.shape)
    if per_tensor:
        shape = [1] * x.dim()
    elif block is None:
        shape[-1] = 1
    else:
        shape[-1] = ceil_div(shape[-1], block[1])
        if block[0] > 1:
            shape[-2] = ceil_div(shape[-2], block[0])
    return x.new_empty(x.shape, dtype=FORMATS[format][0]), x.new_empty(shape, dtype=torch.float32)


@op(
    "_quantize(Tensor x, str format, bool per_tensor, int[]? block) -> (Tensor, Tensor)",
    fake=_empty_results,
)
def quantize(
    x: Tensor, format: str, per_tensor: bool, block: list[int] | None
) -> tuple[Tensor, Tensor]:
    checks.dtype("x", x, checks.FLOATS)
    m, k = checks.matrix_size("x", x) if x.dim() else (1, 1)
    backend = _backends.select("quantize", x.device)
    rule = FORMATS[format][1]
    codes, scales = _empty_results(x, format, per_tensor, block)
    if not x.numel():
        scales.fill_(rule.least_scale)
    elif per_tensor:
        backend.quantize_tensor(codes.view(m, k), scales.view(1), x.reshape(m, k), rule)
    else:
        tile = (1, k) if block is None else (block[0], block[1])
        # Tiles must not straddle two matrices of a stack, so ragged ones go a matrix at a time.
        rows = x.shape[-2] if tile[0] > 1 and x.shape[-2] % tile[0] else m
        all_codes, all_x = codes.view(-1, rows, k), x.reshape(-1, rows, k)
        all_scales = scales.view(m // rows, -1, scales.shape[-1])
        for i in range(m // rows):
            backend.quantize_tiles(all_codes[i], all_scales[i], all_x[i], tile, rule, None, None)
    return codes, scales
