"""The private ops under `qgemm.quantize` and `quantize_dual`. Scales lie along the last axis."""

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._backends.encodings import Coded
from qgemm._backends.protocol import Backend
from qgemm._ops import checks, formats
from qgemm._ops.formats import FORMATS
from qgemm._ops.library import op

_OPTIONS = "int[]? block, str rounding"


def _empty_results(
    x: Tensor, format: str, per_tensor: bool, block: list[int] | None, *_: str
) -> tuple[Tensor, Tensor]:
    data, scales = formats.part_shapes(format, None if per_tensor else -1, x.shape, block)
    scale_dtype = torch.uint8 if FORMATS[format].scaling == "mx" else torch.float32
    return x.new_empty(data, dtype=FORMATS[format].dtype), x.new_empty(scales, dtype=scale_dtype)


@op(
    f"_quantize(Tensor x, str format, bool per_tensor, {_OPTIONS}) -> (Tensor, Tensor)",
    fake=_empty_results,
)
def quantize(
    x: Tensor, format: str, per_tensor: bool, block: list[int] | None, rounding: str
) -> tuple[Tensor, Tensor]:
    checks.dtype("x", x, checks.FLOATS)
    m, k = checks.matrix_size("x", x) if x.dim() else (1, 1)
    backend = _backends.select("quantize", x.device)
    rule = FORMATS[format].rule
    codes, scales = _empty_results(x, format, per_tensor, block)
    if not x.numel():
        scales.fill_(rule.least_scale)
    elif FORMATS[format].scaling in ("mx", "tensor"):
        # A stack of transposed matrices cannot be viewed as one.
        rows = x.shape[-2] if x.dim() > 2 and x.stride(-2) == 1 != x.stride(-1) else m
        stack = x.reshape(-1, rows, k)
        _two_way(backend, stack, format, rounding, _stacked(codes, scales, stack), None)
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


def _empty_pairs(
    x: Tensor, format: str, block: list[int] | None, *_: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return *_empty_results(x, format, False, block), *_empty_results(x.mT, format, False, block)


@op(
    f"_quantize_dual(Tensor x, str format, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)",
    fake=_empty_pairs,
)
def quantize_dual(
    x: Tensor, format: str, block: list[int] | None, rounding: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The codes and scales of `x`, then those of `x.mT`."""
    checks.dtype("x", x, checks.FLOATS)
    checks.matrix_size("x", x)
    # No tile holds a whole row and a whole column, so scales for those take a pass each.
    if FORMATS[format].scaling == "line" or not x.numel():
        options = format, False, block, rounding
        return *quantize(x, *options), *quantize(x.mT, *options)
    backend = _backends.select("quantize_dual", x.device)
    results = _empty_pairs(x, format, block)
    stack = x.reshape(-1, *x.shape[-2:])
    rows, columns = _stacked(*results[:2], stack), _stacked(*results[2:], stack.mT)
    if block is not None:
        backend.quantize_blocks(stack, rows, columns, (block[0], block[1]), FORMATS[format].rule)
    else:
        _two_way(backend, stack, format, rounding, rows, columns)
    return results


def _stacked(codes: Tensor, scales: Tensor, stack: Tensor) -> Coded:
    count, lines, _ = stack.shape
    shape = (1, 1, 1) if scales.numel() == 1 else (count, -1, scales.shape[-1])
    return Coded(codes.view(count, lines, -1), scales.view(shape))


def _two_way(
    backend: Backend, x: Tensor, format: str, rounding: str, rows: Coded, columns: Coded | None
) -> None:
    if FORMATS[format].scaling == "mx":
        backend.quantize_mx(x, rows, columns, rounding == "up")
    else:
        backend.quantize_hifloat8(x, rows, columns, FORMATS[format].rule)
