"""`QuantizedTensor`, the public face of an `Operand`, and the checks of its fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from qgemm._core import checks
from qgemm._core.formats import FORMATS, MX_SCALES, Block, Format, format_named
from qgemm._core.operand import Operand, for_each_row

_NAMES = tuple(FORMATS)
_PARTS = ("data", "scales", "zero_points", "global_scale")


@dataclass(eq=False)
class QuantizedTensor:
    """Codes, and the scales that multiply them back into values.

    Attributes:
        data: The codes. Those of 4 bits are two a byte along `axis`, the first in the low nibble.
        scales: Of the data's rank, with `axis` shrunk to the count of blocks.
        format: The name that `quantize` takes.
        axis: The axis that scales are shared along, or None if one scale covers the tensor.
        shape: The shape of the values.
        block: For "fp8_block" and for groups, the size of a block across `axis` and along it.
        zero_points: For "uint4": uint8, shaped as the scales, and subtracted from the codes.
        global_scale: For "nvfp4": float32, and multiplies every value. It has one element, one
            for each row, or one for each matrix of a stack.
    """

    data: Tensor
    scales: Tensor
    format: str
    axis: int | None
    shape: torch.Size
    block: tuple[int, int] | None = None
    zero_points: Tensor | None = None
    global_scale: Tensor | None = None

    # Integer codes and scales cannot tell autograd that they stand for a tensor that requires grad.
    # This scalar -0.0 does, and whatever is computed from the values adds it.
    _refusal = cast(Tensor | None, None)

    def __post_init__(self) -> None:
        checks.tensor("data", self.data)
        checks.tensor("scales", self.scales)
        rank = self.data.dim()
        if not isinstance(self.shape, tuple | list) or len(self.shape) != rank:
            raise ValueError(f"shape is {self.shape!r}. It must have rank {rank}, as data has.")
        self.shape = torch.Size(self.shape)
        self.block = checked_block(self.format, self.shape, self.axis, self.block)
        # Bytes are read as bits, so a part of another dtype or shape would give wrong values.
        has_extras = self.zero_points is not None or self.global_scale is not None
        if has_extras or torch.uint8 in (
            FORMATS[self.format].dtype,
            FORMATS[self.format].scale_dtype,
        ):
            self._check_parts()

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values: each code times its scale, in float32 or wider, rounded to `dtype`."""
        checks.one_of("dtype", dtype, (*checks.FLOATS, torch.float64))
        self._check_parts()
        for name, part in self._tensors().items():
            checks.same_device(name, part, "data", self.data)
        format = format_named(self.format, self.block)
        if self.axis is None or format.granularity == "tensor":
            values = format.dequantize(self.data, self.scales, 0, dtype)
        else:
            values = self._operand().dequantize(dtype).movedim(-1, self.axis)
        return values if self._refusal is None else values + self._refusal.to(values)

    def t(self) -> "QuantizedTensor":
        """A view with the last two axes swapped."""
        if self.data.dim() < 2:
            return self
        axis = None if self.axis is None else self._mirrored(self.axis)
        shape = torch.Size((*self.shape[:-2], self.shape[-1], self.shape[-2]))
        parts = {name: t.mT if t.dim() > 1 else t for name, t in self._tensors().items()}
        if self.global_scale is not None:
            parts["global_scale"] = self.global_scale
            if axis == self.axis:  # both axes count rows
                rows = self.data.movedim(cast(int, axis), -1).shape[:-1]
                parts["global_scale"] = for_each_row(self.global_scale, rows).mT
        swapped = QuantizedTensor(
            format=self.format, axis=axis, shape=shape, block=self.block, **parts
        )
        return swapped._refusing(self._refusal)

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        """The same codes and scales on `device`."""
        if isinstance(device, torch.dtype):
            raise ValueError(f"device is {device}. To get values of a dtype, call dequantize.")
        parts = {name: part.to(device) for name, part in self._tensors().items()}
        moved = QuantizedTensor(
            format=self.format, axis=self.axis, shape=self.shape, block=self.block, **parts
        )
        return moved._refusing(None if self._refusal is None else self._refusal.to(device))

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a file holds no part of autograd's graph."""
        state = {name: each for name, each in vars(self).items() if name != "_refusal"}
        parts, is_tracked = self._tensors().items(), self._refusal is not None
        return state | {name: t.detach() for name, t in parts if is_tracked or t.grad_fn}

    @staticmethod
    def _trusted(*fields: Any) -> "QuantizedTensor":
        """From all the fields, as a quantizer made them. Checking them would take microseconds."""
        if torch.compiler.is_compiling():
            return QuantizedTensor(*fields)
        made = object.__new__(QuantizedTensor)
        vars(made).update(zip(QuantizedTensor.__match_args__, fields, strict=True))
        return made

    def _tensors(self) -> dict[str, Any]:
        parts = self.data, self.scales, self.zero_points, self.global_scale
        return {name: t for name, t in zip(_PARTS, parts, strict=True) if t is not None}

    def _operand(self) -> Operand:
        """With `axis`, which is not None, moved to the end."""
        axis, format = cast(int, self.axis), format_named(self.format, self.block)
        data, scales = self.data.movedim(axis, -1), self.scales.movedim(axis, -1)
        zero_points = None if self.zero_points is None else self.zero_points.movedim(axis, -1)
        return Operand.from_grid(
            format, data, scales, self.shape[axis], zero_points, self.global_scale
        )

    def _refusing(self, refusal: Tensor | None) -> "QuantizedTensor":
        if refusal is not None:
            self._refusal = refusal
        return self

    def _check_parts(self) -> None:
        fields = self.format, self.axis, self.shape, self.block
        check_parts("", self.data, self.scales, *fields, self.zero_points, self.global_scale)

    def _mirrored(self, axis: int) -> int:
        """Where `axis` goes when the last two axes swap."""
        rank = self.data.dim()
        return axis + {rank - 2: 1, rank - 1: -1}.get(axis % rank, 0)


# Saved files name the class by its public path, so that they outlive this module's name.
QuantizedTensor.__module__ = "qgemm"
torch.serialization.add_safe_globals([QuantizedTensor])


def checked_block(
    name: str, shape: Sequence[int], axis: int | None, block: Sequence[int] | None
) -> Block | None:
    """Check that `axis` and `block` suit the format and the shape.

    Returns the block in force, for a format that has a choice of them.
    """
    checks.one_of("format", name, _NAMES)
    format, rank = FORMATS[name], len(shape)
    is_int = isinstance(axis, int) and not isinstance(axis, bool)
    if axis is not None and not (is_int and -rank <= axis < rank):
        axes = f"None or an int from {-rank} to {rank - 1}" if rank else "None"
        raise ValueError(f"axis is {axis!r}. For a tensor of rank {rank} it must be {axes}.")
    if axis is None and format.block is not None:
        raise ValueError(f"axis is None. Format {name!r} needs the axis that blocks lie along.")
    if block is None:
        return format.block if format.blocks or format.groups else None
    choices: list[Block | None] = [*format.blocks, *((1, group) for group in format.groups)]
    if format.groups and axis is not None and format.block is not None:
        choices.append((1, shape[axis]))  # the whole row
    if not choices or axis is None:
        raise ValueError(f"block is {block!r}. For format {name!r} it must be None.")
    if (given := tuple(block) if isinstance(block, list) else block) not in choices:
        default = [None] if format.block is None else []
        checks.one_of("block", given, [*default, *choices])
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
    zero_points: Tensor | None,
    global_scale: Tensor | None,
) -> None:
    """Check a `QuantizedTensor` that a caller may have put together. `owner` starts each name."""
    format, when = format_named(name, block), f" for format {name!r}"
    checks.dtype(f"{owner}data", data, (format.dtype,), when)
    checks.dtype(f"{owner}scales", scales, scale_dtypes(format), when)
    data_shape, scales_shape = _part_shapes(format, axis, shape)
    is_scalar = (axis is None or format.granularity == "tensor") and scales.shape in ((), (1,))
    if tuple(data.shape) != data_shape:
        field, part, wanted = "data", data, data_shape
    elif tuple(scales.shape) != scales_shape and not is_scalar:
        field, part, wanted = "scales", scales, scales_shape
    else:
        rows = () if global_scale is None or axis is None else data.movedim(axis, -1).shape[:-1]
        check_extras(owner, format, scales, zero_points, global_scale, rows)
        return
    values = f"{name!r} values of shape {tuple(shape)} along axis {axis}"
    raise checks.bad_shape(f"{owner}{field}", part, f"shape {wanted}, for {values}")


def scale_dtypes(format: Format) -> tuple[torch.dtype, ...]:
    """Those that a caller may hold the scales in."""
    if format.scale_dtype == torch.float32:
        return checks.FLOATS
    return MX_SCALES if format.is_mx else (format.scale_dtype,)


def check_extras(
    owner: str,
    format: Format,
    scales: Tensor,
    zero_points: Tensor | None,
    global_scale: Tensor | None,
    rows: Sequence[int],
) -> None:
    """Check the two parts that only some formats have. `rows` is the values' shape without K."""
    if zero_points is global_scale is None and not (format.zero_points or format.global_scale):
        return
    when, rows = f" for format {format.name!r}", tuple(rows)
    for name, part, dtype, shapes in (
        ("zero_points", zero_points, format.zero_point_dtype, [tuple(scales.shape)]),
        (
            "global_scale",
            global_scale,
            torch.float32,
            [(1,), rows[:1], rows, (), (*rows[:1], 1)[: len(rows)]],
        ),
    ):
        if not getattr(format, name):
            if part is not None:
                raise ValueError(f"{owner}{name} is given. It must be None{when}.")
        elif not isinstance(part, Tensor):
            raise checks.bad_type(f"{owner}{name}", part, f"a tensor{when}")
        else:
            checks.dtype(f"{owner}{name}", part, (dtype,), when)
            if tuple(part.shape) not in shapes:
                wanted = f"shape {checks.either(list(dict.fromkeys(shapes[:3])))}"
                raise checks.bad_shape(f"{owner}{name}", part, wanted)
