"""`quantize` and `quantize_dual`, and the pair of codes and scales that they return."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qgemm import _ops
from qgemm._backends.encodings import MX_BLOCK
from qgemm._backends.reference import codes
from qgemm._ops import checks, formats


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

    def __post_init__(self) -> None:
        checks.tensor("data", self.data)
        checks.tensor("scales", self.scales)
        rank = self.data.dim()
        if not isinstance(self.shape, tuple | list) or len(self.shape) != rank:
            raise ValueError(f"shape is {self.shape!r}. It must have rank {rank}, as data has.")
        self.block = formats.checked_block(self.format, rank, self.axis, self.block)
        self.shape = torch.Size(self.shape)
        # These are read as bits, so a part of another dtype or shape would give wrong values.
        if formats.FORMATS[self.format].scaling in ("mx", "tensor"):
            self._check_parts()

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values: each code times its scale, in float32 or wider, rounded to `dtype`."""
        checks.one_of("dtype", dtype, (*checks.FLOATS, torch.float64))
        self._check_parts()
        checks.same_device("scales", self.scales, "data", self.data)
        wide = torch.promote_types(dtype, torch.float32)
        scales = self.scales
        if formats.FORMATS[self.format].scaling == "mx" and self.axis is not None:
            scales = self._spread(codes.mx_values(scales.view(torch.uint8)), self.axis, MX_BLOCK)
        elif self.block is not None and self.axis is not None:
            across, along = self.block
            scales = self._spread(scales, self.axis, along)
            if across > 1:
                scales = self._spread(scales, self._mirrored(self.axis), across)
        return (self._code_values().to(wide) * scales.to(wide)).to(dtype)

    def t(self) -> "QuantizedTensor":
        """A view with the last two axes swapped."""
        if self.data.dim() < 2:
            return self
        axis = None if self.axis is None else self._mirrored(self.axis)
        scales = self.scales.mT if self.scales.dim() > 1 else self.scales
        shape = torch.Size((*self.shape[:-2], self.shape[-1], self.shape[-2]))
        return QuantizedTensor(self.data.mT, scales, self.format, axis, shape, self.block)

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        """The same codes and scales on `device`."""
        if isinstance(device, torch.dtype):
            raise ValueError(f"device is {device}. To get values of a dtype, call dequantize.")
        data, scales = self.data.to(device), self.scales.to(device)
        return QuantizedTensor(data, scales, self.format, self.axis, self.shape, self.block)

    def _check_parts(self) -> None:
        formats.check_parts(
            "", self.data, self.scales, self.format, self.axis, self.shape, self.block
        )

    def _code_values(self) -> Tensor:
        if self.format == "mxfp4" and self.axis is not None:
            values = codes.e2m1_values(self.data.movedim(self.axis, -1), self.shape[self.axis])
            return values.movedim(-1, self.axis)
        return codes.hifloat8_values(self.data) if self.format == "hifloat8" else self.data

    def _mirrored(self, axis: int) -> int:
        """Where `axis` goes when the last two axes swap."""
        rank = self.data.dim()
        return axis + {rank - 2: 1, rank - 1: -1}.get(axis % rank, 0)

    def _spread(self, scales: Tensor, axis: int, times: int) -> Tensor:
        return scales.repeat_interleave(times, axis).narrow(axis, 0, self.shape[axis])


# Saved files name the class by its public path, so that they outlive this module's name.
QuantizedTensor.__module__ = "qgemm"
torch.serialization.add_safe_globals([QuantizedTensor])


def quantize(
    x: Tensor,
    format: str,
    *,
    axis: int | None = -1,
    block: tuple[int, int] | None = None,
    rounding: str = "up",
) -> QuantizedTensor:
    """Quantize `x`, with scales that follow the largest magnitude under each.

    Args:
        x: bfloat16, float16 or float32 values.
        format: "fp8", "fp8_e5m2", "int8", "fp8_block", "mxfp8_e4m3", "mxfp8_e5m2", "mxfp4" or
            "hifloat8".
        axis: The axis that scales are shared along, which a product must contract. The codes
            are contiguous along it. None gives one scale for the whole tensor.
        block: For "fp8_block": (1, 128), the default, or (128, 128) over the last two axes.
        rounding: "up" or "floor": how an MX format picks its powers of two. Under "floor" the
            largest values may saturate. It does not change float32 scales.
    """
    checks.tensor("x", x)
    block = formats.checked_block(format, x.dim(), axis, block)
    formats.check_rounding(rounding)
    if axis is None:
        data, scales = _ops.QUANTIZE(x.detach(), format, True, None, rounding)
    else:
        data, scales = _ops.QUANTIZE(x.detach().movedim(axis, -1), format, False, block, rounding)
        data, scales = data.movedim(-1, axis), scales.movedim(-1, axis)
    return QuantizedTensor(data, scales, format, axis, x.shape, block)


def quantize_dual(
    x: Tensor, format: str, *, block: tuple[int, int] | None = None, rounding: str = "up"
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """`quantize(x, axis=-1)` and `quantize(x, axis=-2)`, in one pass where the format allows.

    Training needs both, since a product and its gradient contract different axes of `x`.
    """
    checks.tensor("x", x)
    if x.dim() < 2:
        raise checks.bad_shape("x", x, "rank 2 or more")
    block = formats.checked_block(format, x.dim(), -1, block)
    formats.check_rounding(rounding)
    data, scales, other_data, other_scales = _ops.QUANTIZE_DUAL(x.detach(), format, block, rounding)
    return (
        QuantizedTensor(data, scales, format, -1, x.shape, block),
        QuantizedTensor(other_data.mT, other_scales.mT, format, -2, x.shape, block),
    )
