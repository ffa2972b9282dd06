"""`Operand`: a format and its tensors, as kernels read and write them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qgemm._core import sparsity
from qgemm._core.formats import PLAIN, Format
from qgemm._core.sizes import aligned, ceil_div


class Operand(NamedTuple):
    """Rows of `k` values each: the tokens of A, or the channels of B. A stack has an axis before.

    | granularity | `scales`, and `zero_points` if it has them |
    |---|---|
    | None | None |
    | "tensor" | [1] |
    | "row" | [..., rows], with no axis for K. In a dense GEMM, one element may serve every row |
    | "block" | [..., ceil(rows / block[0]), ceil(K / block[1])] |

    They have the format's `scale_dtype` and `zero_point_dtype`, but the scales of a weight's
    `groups` may also be 16-bit. Any stride may be 0. In W8A8, "row" scales may be None, for 1.
    `prepacked` describes a prepacked operand.
    """

    format: Format
    data: Tensor  # [..., rows, format.width(k)]
    scales: Tensor | None
    k: int
    zero_points: Tensor | None = None
    meta: Tensor | None = None  # for a sparse format, where the kept codes lie
    global_scale: Tensor | None = None  # float32 [..., rows]

    @staticmethod
    def plain(values: Tensor) -> "Operand":
        return Operand(PLAIN[values.dtype], values, None, values.shape[-1])

    @staticmethod
    def from_grid(
        format: Format,
        data: Tensor,
        scales: Tensor,
        k: int,
        zero_points: Tensor | None = None,
        global_scale: Tensor | None = None,
    ) -> "Operand":
        """From parts as `Format` and `QuantizedTensor` have them, with K as their last axis."""
        if format.block is None:
            scales = scales.view(1) if format.granularity == "tensor" else scales.squeeze(-1)
            zero_points = None if zero_points is None else zero_points.squeeze(-1)
        if global_scale is not None:
            global_scale = for_each_row(global_scale, data.shape[:-1])
        return Operand(format, data, scales, k, zero_points, None, global_scale)

    @staticmethod
    def empty(
        format: Format,
        rows: int,
        k: int,
        device: torch.device,
        scale: Tensor | None = None,
        zero_point: Tensor | None = None,
    ) -> "Operand":
        """Room for a GEMM's A, with aligned rows, and for its scales unless one `scale` is given.

        Block scales are column-major, since a step of the mainloop reads one column of them.
        """
        width = format.width(k)
        data = torch.empty_strided(
            (rows, width), (aligned(width), 1), dtype=format.element.dtype, device=device
        )
        shape: tuple[int, ...] = (rows,)
        strides: tuple[int, ...] = (1,)
        if format.block is not None:
            shape, strides = format.scale_shape((rows, k)), (1, aligned(rows, 4))
        if scale is not None:
            scales = scale if format.block is None else scale.expand(shape)
            return Operand(format, data, scales, k, zero_point)
        scales = torch.empty_strided(shape, strides, dtype=format.scale_dtype, device=device)
        zero_points = torch.empty_like(scales, dtype=torch.int32) if format.zero_points else None
        return Operand(format, data, scales, k, zero_points)

    def grid(self, part: Tensor | None) -> Tensor | None:
        """`scales` or `zero_points` with an axis for K, as `Format`'s methods take them."""
        if part is None or part.dim() == self.data.dim():
            return part
        shared = self.format.granularity == "tensor"
        return part.view((1,) * self.data.dim()) if shared else part.unsqueeze(-1)

    def matrix(self, index: int) -> "Operand":
        """One matrix of a stack."""
        shared = self.format.granularity == "tensor"
        scales, zero_points, global_scale = (
            part if part is None or shared else part[index]
            for part in (self.scales, self.zero_points, self.global_scale)
        )
        return Operand(
            self.format, self.data[index], scales, self.k, zero_points, None, global_scale
        )

    def rows(self, rows: slice) -> "Operand":
        """A view of some rows of each matrix, which start where a block does."""
        height, axis = self.format.block_rows, self.data.dim() - 2
        blocks = (slice(None),) * axis + (slice(rows.start // height, ceil_div(rows.stop, height)),)
        scales, zero_points = (
            part if part is None or part.shape[axis:][:1] in ((), (1,)) else part[blocks]
            for part in (self.scales, self.zero_points)
        )
        meta = None if self.meta is None else self.meta[:, rows]
        global_scale = None if self.global_scale is None else self.global_scale[..., rows]
        data = self.data[..., rows, :]
        return Operand(self.format, data, scales, self.k, zero_points, meta, global_scale)

    def codes(self) -> Tensor:
        """`data`, decompressed if it is sparse."""
        if self.meta is None:
            return self.data
        return sparsity.decompress(self.data, self.meta)[:, : self.k]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        scales, zero_points = self.grid(self.scales), self.grid(self.zero_points)
        return self.format.dequantize(
            self.codes(), scales, self.k, dtype, zero_points, self.global_scale
        )


def for_each_row(global_scale: Tensor, rows: Sequence[int]) -> Tensor:
    """A view of shape `rows`, of one scale or of those for the first axes of that shape."""
    if global_scale.numel() == 1:
        return global_scale.view(()).expand(rows)
    return global_scale[(..., *(None,) * (len(rows) - global_scale.dim()))].expand(rows)
