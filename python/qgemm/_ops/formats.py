"""The number formats that `quantize` makes, and the rule that gives each its scales."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qgemm._backends.encodings import MX_BLOCK, MX_SCALES, PACKED_E2M1
from qgemm._backends.protocol import BLOCK, Tile, ceil_div
from qgemm._backends.rule import E4M3, INT8, ScaleRule
from qgemm._ops import checks

E5M2 = ScaleRule(-57344.0, 57344.0)
# HiFloat8's precision tapers, so amax goes on the last value that has three bits of mantissa.
HIFLOAT8 = ScaleRule(-15.0, 15.0)
# A gradient needs range more, and gets the last value that has two.
_HIFLOAT8_GRADIENT = ScaleRule(-224.0, 224.0)


class Format(NamedTuple):
    dtype: torch.dtype  # of the codes
    element: str  # as `Operand` names it
    scaling: str  # one scale for a "line", a "block" or the "tensor"; or "mx"
    rule: ScaleRule  # for float32 scales


FORMATS = {
    "fp8": Format(torch.float8_e4m3fn, "e4m3", "line", E4M3),
    "fp8_e5m2": Format(torch.float8_e5m2, "e5m2", "line", E5M2),
    "int8": Format(torch.int8, "int8", "line", INT8),
    "fp8_block": Format(torch.float8_e4m3fn, "e4m3", "block", E4M3),
    "mxfp8_e4m3": Format(torch.float8_e4m3fn, "e4m3", "mx", E4M3),
    "mxfp8_e5m2": Format(torch.float8_e5m2, "e5m2", "mx", E5M2),
    "mxfp4": Format(PACKED_E2M1, "e2m1", "mx", ScaleRule(-6.0, 6.0)),
    "hifloat8": Format(torch.uint8, "hifloat8", "tensor", HIFLOAT8),
}
_BLOCKS = ((1, BLOCK), (BLOCK, BLOCK))


def rule_of(format: str, gradient: bool) -> ScaleRule:
    return _HIFLOAT8_GRADIENT if gradient and format == "hifloat8" else FORMATS[format].rule


def check_rounding(rounding: str) -> None:
    checks.one_of("rounding", rounding, ("up", "floor"))


def checked_block(
    format: str, rank: int, axis: int | None, block: Sequence[int] | None
) -> Tile | None:
    """Check that `axis` and `block` suit the format and the rank, and return the block in force."""
    checks.one_of("format", format, tuple(FORMATS))
    is_int = isinstance(axis, int) and not isinstance(axis, bool)
    if axis is not None and not (is_int and -rank <= axis < rank):
        axes = f"None or an int from {-rank} to {rank - 1}" if rank else "None"
        raise ValueError(f"axis is {axis!r}. For a tensor of rank {rank} it must be {axes}.")
    if axis is None and FORMATS[format].scaling in ("block", "mx"):
        raise ValueError(f"axis is None. Format {format!r} needs the axis that blocks lie along.")
    if format != "fp8_block":
        if block is not None:
            raise ValueError(f"block is {block!r}. For format {format!r} it must be None.")
        return None
    if block is None:
        return _BLOCKS[0]
    checks.one_of("block", tuple(block) if isinstance(block, list) else block, _BLOCKS)
    if block[0] > 1 and axis is not None and (rank < 2 or axis % rank < rank - 2):
        raise ValueError(
            f"axis is {axis}, in a tensor of rank {rank}. With block {_BLOCKS[1]} the rank must "
            "be 2 or more, and axis one of the last two."
        )
    return int(block[0]), int(block[1])


def part_shapes(
    format: str, axis: int | None, shape: Sequence[int], block: Sequence[int] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the codes and of the scales that hold values of `shape`."""
    data, scales, scaling = list(shape), list(shape), FORMATS[format].scaling
    if axis is None or scaling == "tensor":
        return tuple(data), (1,) * len(shape)
    if format == "mxfp4":
        data[axis] = ceil_div(shape[axis], 2)
    if block is None:
        scales[axis] = ceil_div(shape[axis], MX_BLOCK) if scaling == "mx" else 1
    else:
        for each in (-2, -1) if block[0] > 1 else (axis,):
            scales[each] = ceil_div(shape[each], BLOCK)
    return tuple(data), tuple(scales)


def check_parts(
    owner: str,
    data: Tensor,
    scales: Tensor,
    format: str,
    axis: int | None,
    shape: Sequence[int],
    block: Sequence[int] | None,
) -> None:
    """Check a `QuantizedTensor` that a caller may have put together. `owner` starts each name."""
    when = f" for format {format!r}"
    scaling = FORMATS[format].scaling
    checks.dtype(f"{owner}data", data, (FORMATS[format].dtype,), when)
    checks.dtype(f"{owner}scales", scales, MX_SCALES if scaling == "mx" else checks.FLOATS, when)
    data_shape, scales_shape = part_shapes(format, axis, shape, block)
    is_scalar = (axis is None or scaling == "tensor") and scales.shape in ((), (1,))
    if tuple(data.shape) != data_shape:
        name, part, wanted = "data", data, data_shape
    elif tuple(scales.shape) != scales_shape and not is_scalar:
        name, part, wanted = "scales", scales, scales_shape
    else:
        return
    values = f"{format!r} values of shape {tuple(shape)} along axis {axis}"
    raise checks.bad_shape(f"{owner}{name}", part, f"shape {wanted}, for {values}")
