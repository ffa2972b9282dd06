"""The private ops under `qgemm.quantize` and `quantize_dual`. Scales lie along the last axis."""

from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._backends.encodings import Coded
from qgemm._backends.protocol import Backend
from qgemm._backends.rule import ScaleRule
from qgemm._ops import checks, formats, limits
from qgemm._ops.formats import FORMATS
from qgemm._ops.library import op

_OPTIONS = "int[]? block, str rounding, bool gradient=False"
_LARGE = 2**26  # elements, from which a kernel's time is several times that of launching Triton


def empty_results(
    x: Tensor, format: str, per_tensor: bool, block: list[int] | None, *_: Any
) -> tuple[Tensor, Tensor]:
    data, scales = formats.part_shapes(format, None if per_tensor else -1, x.shape, block)
    scale_dtype = torch.uint8 if FORMATS[format].scaling == "mx" else torch.float32
    return x.new_empty(data, dtype=FORMATS[format].dtype), x.new_empty(scales, dtype=scale_dtype)


def block_major(scales: Tensor) -> Tensor:
    """Empty scales of this shape, with each block's side by side, as the products read them."""
    return scales.new_empty(scales.mT.shape).mT


@op(
    f"_quantize(Tensor x, str format, bool per_tensor, {_OPTIONS}) -> (Tensor, Tensor)",
    fake=empty_results,
)
def quantize(
    x: Tensor,
    format: str,
    per_tensor: bool,
    block: list[int] | None,
    rounding: str,
    gradient: bool = False,
) -> tuple[Tensor, Tensor]:
    checks.dtype("x", x, checks.FLOATS)
    m, k = limits.matrix("x", x.shape) if x.dim() else (1, 1)
    backend = _backends.select("quantize", x.device)
    rule = formats.rule_of(format, gradient)
    codes, scales = empty_results(x, format, per_tensor, block)
    if not x.numel():
        scales.fill_(rule.least_scale)
    elif FORMATS[format].scaling in ("mx", "tensor"):
        # A stack of transposed matrices cannot be viewed as one.
        rows = x.shape[-2] if x.dim() > 2 and x.stride(-2) == 1 != x.stride(-1) else m
        stack = x.reshape(-1, rows, k)
        _two_way(backend, stack, format, rule, rounding, _stacked(codes, scales, stack), None)
    elif block is not None and _suits_stack_kernel(x, block):
        stack, tile = x.reshape(-1, *x.shape[-2:]), (block[0], block[1])
        backend.quantize_blocks(stack, _stacked(codes, scales, stack), None, tile, rule)
    elif per_tensor:
        backend.quantize_tensor(codes.view(m, k), scales.view(1), x.reshape(m, k), rule)
    else:
        tile = (1, k) if block is None else (block[0], block[1])
        matrices = codes.view(m, k), scales.view(-1, scales.shape[-1]), x.reshape(m, k)
        backend.quantize_tiles(*matrices, tile, rule, None, None)
    return codes, scales


def _suits_stack_kernel(x: Tensor, block: list[int]) -> bool:
    """Only it keeps squares from straddling two matrices, and it streams a large input faster."""
    straddles = x.dim() > 2 and x.shape[:-2].numel() > 1 and x.shape[-2] % block[0] != 0
    return straddles or (x.dim() > 1 and x.numel() >= _LARGE)


def _empty_pairs(
    x: Tensor, format: str, block: list[int] | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (codes, scales), (columns, column_scales) = (
        empty_results(values, format, False, block) for values in (x, x.mT)
    )
    if block is not None and block[0] == 1:
        scales, column_scales = block_major(scales), block_major(column_scales)
    return codes, scales, columns, column_scales


@op(
    f"_quantize_dual(Tensor x, str format, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)",
    fake=_empty_pairs,
)
def quantize_dual(
    x: Tensor, format: str, block: list[int] | None, rounding: str, gradient: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The codes and scales of `x`, then those of `x.mT`."""
    checks.dtype("x", x, checks.FLOATS)
    limits.stack("x", x.shape)
    backend = _backends.select("quantize_dual", x.device)
    results, rule = _empty_pairs(x, format, block), formats.rule_of(format, gradient)
    if not x.numel():
        for scales in results[1::2]:
            scales.fill_(rule.least_scale)
        return results
    stack = x.reshape(-1, *x.shape[-2:])
    rows, columns = _stacked(*results[:2], stack), _stacked(*results[2:], stack.mT)
    if block is not None:
        backend.quantize_blocks(stack, rows, columns, (block[0], block[1]), rule)
    elif FORMATS[format].scaling == "line":
        backend.quantize_lines(stack, rows, columns, rule)
    else:
        _two_way(backend, stack, format, rule, rounding, rows, columns)
    return results


def _stacked(codes: Tensor, scales: Tensor, stack: Tensor) -> Coded:
    count, lines, _ = stack.shape
    shape = (1, 1, 1) if scales.numel() == 1 else (count, -1, scales.shape[-1])
    return Coded(codes.view(count, lines, -1), scales.view(shape))


def _two_way(
    backend: Backend,
    x: Tensor,
    format: str,
    rule: ScaleRule,
    rounding: str,
    rows: Coded,
    columns: Coded | None,
) -> None:
    if FORMATS[format].scaling == "mx":
        backend.quantize_mx(x, rows, columns, rounding == "up")
    else:
        backend.quantize_hifloat8(x, rows, columns, rule)
