"""What a backend is: a module with these five functions.

Arguments are already checked. Problems are not empty, except that a product's K may be 0. Tensors
may have any strides and offset; a backend copies those that its kernels cannot follow. It reports
each kernel that it launches to `_trace.kernel`.
"""

from typing import Protocol

from torch import Tensor

from qgemm._backends.rule import ScaleRule

BLOCK = 128  # the side of the block that one block scale covers
Tile = tuple[int, int]  # the rows and columns that share a scale


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


class Backend(Protocol):
    def scaled_mm(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        a_scales: Tensor,
        b_scales: Tensor,
        bias: Tensor | None,
        azp_adj: Tensor | None,
        azp: Tensor | None,
        activation: str | None,
        fast_accum: bool,
        /,
    ) -> None:
        """`out` [M, N] from `a` [M, K] and `b` [K, N]. Every other tensor is 1-D.

        Scales are float32 and zero points int32; they and `azp` may have one element, which
        serves every row or column. `bias` is bfloat16, float16 or float32.
        """

    def block_scaled_mm(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        a_scales: Tensor,
        b_scales: Tensor,
        bias: Tensor | None,
        activation: str | None,
        /,
    ) -> None:
        """The same for FP8, with scales [M, ceil(K/128)] and [ceil(K/128), ceil(N/128)]."""

    def quantize_static(
        self, codes: Tensor, x: Tensor, scales: Tensor, tile: Tile, azp: Tensor | None, /
    ) -> None:
        """Multiply each tile of `x` [M, K] by the float32 reciprocal of its entry in `scales`.

        `azp`, one element, is added after rounding. NaN becomes FP8's NaN or INT8's 0.
        """

    def quantize_tensor(self, codes: Tensor, scale: Tensor, x: Tensor, rule: ScaleRule, /) -> None:
        """Write the one `scale` of all of `x`, then go on as `quantize_static`."""

    def quantize_tiles(
        self,
        codes: Tensor,
        scales: Tensor,
        x: Tensor,
        tile: Tile,
        rule: ScaleRule,
        azp: Tensor | None,
        scale_ub: Tensor | None,
        /,
    ) -> None:
        """Write a scale, and a zero point if `azp` is given, for each tile, and divide by it.

        `tile` is (1, columns) or (128, 128), and the last tiles may be ragged.
        """
