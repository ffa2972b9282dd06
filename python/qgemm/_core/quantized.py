"""`QuantizedTensor`, the public face of an `Operand`, and the checks of its fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from qgemm._core import checks
from qgemm._core.formats import FORMATS, MX_SCALES, Block, Format, format_named

_NAMES = tuple(FORMATS)


@dataclass(eq=False)
class QuantizedTensor:
    """Codes, and the scales that multiply them back into values.

    Attributes:
        data: The codes. For "mxfp4", two to a byte along `axis`, the first in the low nibble.
        scales: Of the data's rank, with `axis` shrunk to the count of blocks.
        format: The name that `quantize` takes.
        axis: The axis that scales are shared along, or None if one scale covers the tensor.
        shape: The shape of the values.
        block: For "fp8_block", the size of a block across `axis` and along it.
    """

    data: Tensor
    scales: Tensor
    format: str
    axis: int | None
    shape: torch.Size
    block: tuple[int, int] | None = None

    # Integer codes and scales cannot tell autograd that they stand for a tensor that requires grad.
    # This scalar -0.0 does, and whatever is computed from the values adds it.
    _refusal = cast(Tensor | None, None)

    def __post_init__(self) -> None:
        checks.tensor("data", self.data)
        checks.tensor("scales", self.scales)
        rank = self.data.dim()
        if not isinstance(self.shape, tuple | list) or len(self.shape) != rank:
            raise ValueError(f"shape is {self.shape!r}. It must have rank {rank}, as data has.")
        self.block = checked_block(self.format, rank, self.axis, self.block)
        self.shape = torch.Size(self.shape)
        # These are read as bits, so a part of another dtype or shape would give wrong values.
        if FORMATS[self.format].is_mx or FORMATS[self.format].granularity == "tensor":
            self._check_parts()

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values: each code times its scale, in float32 or wider, rounded to `dtype`."""
        checks.one_of("dtype", dtype, (*checks.FLOATS, torch.float64))
        self._check_parts()
        checks.same_device("scales", self.scales, "data", self.data)
        format = format_named(self.format, self.block)
        if self.axis is None or format.granularity == "tensor":
            values = format.dequantize(self.data, self.scales, 0, dtype)
        else:
            parts = self.data.movedim(self.axis, -1), self.scales.movedim(self.axis, -1)
            values = format.dequantize(*parts, self.shape[self.axis], dtype).movedim(-1, self.axis)
        return values if self._refusal is None else values + self._refusal.to(values)

    def t(self) -> "QuantizedTensor":
        """A view with the last two axes swapped."""
        if self.data.dim() < 2:
            return self
        axis = None if self.axis is None else self._mirrored(self.axis)
        scales = self.scales.mT if self.scales.dim() > 1 else self.scales
        shape = torch.Size((*self.shape[:-2], self.shape[-1], self.shape[-2]))
        swapped = QuantizedTensor(self.data.mT, scales, self.format, axis, shape, self.block)
        return swapped._refusing(self._refusal)

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        """The same codes and scales on `device`."""
        if isinstance(device, torch.dtype):
            raise ValueError(f"device is {device}. To get values of a dtype, call dequantize.")
        data, scales = self.data.to(device), self.scales.to(device)
        moved = QuantizedTensor(data, scales, self.format, self.axis, self.shape, self.block)
        return moved._refusing(None if self._refusal is None else self._refusal.to(device))

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a file holds no part of autograd's graph."""
        state = {name: each for name, each in vars(self).items() if name != "_refusal"}
        parts = ("data", "scales")
        return state | {name: state[name].detach() for name in parts if state[name].grad_fn}

    def _refusing(self, refusal: Tensor | None) -> "QuantizedTensor":
        if refusal is not None:
            self._refusal = refusal
        return self

    def _check_parts(self) -> None:
        check_parts("", self.data, self.scales, self.format, self.axis, self.shape, self.block)

    def _mirrored(self, axis: int) -> int:
        """Where `axis` goes when the last two axes swap."""
        rank = self.data.dim()
        return axis + {rank - 2: 1, rank - 1: -1}.get(axis % rank, 0)


# Saved files name the class by its public path, so that they outlive this module's name.
QuantizedTensor.__module__ = "qgemm"
torch.serialization.add_safe_globals([QuantizedTensor])


def checked_block(
    name: str, rank: int, axis: int | None, block: Sequence[int] | None
) -> Block | None:
    """Check that `axis` and `block` suit the format and the rank.

    Returns the block in force, for a format that has a choice of them.
    """
    checks.one_of("format", name, _NAMES)
    format = FORMATS[name]
    is_int = isinstance(axis, int) and not isinstance(axis, bool)
    if axis is not None and not (is_int and -rank <= axis < rank):
        axes = f"None or an int from {-rank} to {rank - 1}" if rank else "None"
        raise ValueError(f"axis is {axis!r}. For a tensor of rank {rank} it must be {axes}.")
    if axis is None and format.block is not None:
        raise ValueError(f"axis is None. Format {name!r} needs the axis that blocks lie along.")
    if block is None:
        return format.block if format.blocks else None
    if not format.blocks:
        raise ValueError(f"block is {block!r}. For format {name!r} it must be None.")
    checks.one_of("block", tuple(block) if isinstance(block, list) else block, format.blocks)
    if block[0] > 1 and axis is not None and (rank < 2 or axis % rank < rank - 2):
        raise ValueError(
            f"axis is {axis}, in a tensor of rank {rank}. With block {tuple(block)} the rank must "
            "be 2 or more, and axis one of the last two."
        )
    return int(block[0]), int(block[1])


def _part_shapes(format: Format, axis: int | None, shape: Sequence[int]) -> list[tuple[int, ...]]:
    """The shapes of the codes and of the scales that hold values of `shape`."""
    if axis is None:
        return [tuple(shape), (1,) * len(shape)]
    axis %= len(shape)
    if axis == len(shape) - 1:
        return [format.data_shape(shape), format.scale_shape(shape)]
    moved = (*shape[:axis], *shape[axis + 1 :], shape[axis])
    parts = format.data_shape(moved), format.scale_shape(moved)
    return [(*part[:axis], part[-1], *part[axis:-1]) for part in parts]


def check_parts(
    owner: str,
    data: Tensor,
    scales: Tensor,
    name: str,
    axis: int | None,
    shape: Sequence[int],
    block: Sequence[int] | None,
) -> None:
    """Check a `QuantizedTensor` that a caller may have put together. `owner` starts each name."""
    format, when = format_named(name, block), f" for format {name!r}"
    checks.dtype(f"{owner}data", data, (format.dtype,), when)
    checks.dtype(f"{owner}scales", scales, MX_SCALES if format.is_mx else checks.FLOATS, when)
    data_shape, scales_shape = _part_shapes(format, axis, shape)
    is_scalar = (axis is None or format.granularity == "tensor") and scales.shape in ((), (1,))
    if tuple(data.shape) != data_shape:
        field, part, wanted = "data", data, data_shape
    elif tuple(scales.shape) != scales_shape and not is_scalar:
        field, part, wanted = "scales", scales, scales_shape
    else:
        return
    values = f"{name!r} values of shape {tuple(shape)} along axis {axis}"
    raise checks.bad_shape(f"{owner}{field}", part, f"shape {wanted}, for {values}")
