"""What a backend is: a module with these functions.

Arguments are already checked. Problems are not empty, except that a product's K may be 0. Tensors
may have any strides and offset; a backend copies those that its kernels cannot follow. It reports
each kernel that it launches to `_trace.kernel`.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from qgemm._backends.encodings import Coded, Operand
from qgemm._backends.reduction import Reduction
from qgemm._backends.rule import ScaleRule

ALIGNMENT = 16  # bytes: of the widest load, and of the rows that TMA or a descriptor follows
BLOCK = 128  # the side of the block that one block scale covers
Tile = tuple[int, int]  # the rows and columns that share a scale

# "swiglu_oai" is g * sigmoid(slope * g) * (u + 1), with g at most the limit and u within it.
SWIGLU_OAI_LIMIT = 7.0
SWIGLU_OAI_SLOPE = 1.702


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


class Projection(NamedTuple):
    """One of an MoE layer's two matrices, for every expert."""

    weight: Tensor  # [E, N, K]
    # float32 [E, N], perhaps with strides of 0; or [E, ceil(N/128), ceil(K/128)]; None for 16 bits
    # MXFP4 has a uint8 `weight` [E, N, ceil(K/2)] and uint8 `scales` [E, N, ceil(K/32)].
    scales: Tensor | None
    bias: Tensor | None  # [E, N]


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

    def sparse_mm(
        self,
        out: Tensor,
        a: Tensor,
        kept: Tensor,
        meta: Tensor,
        a_scales: Tensor,
        b_scales: Tensor,
        bias: Tensor | None,
        /,
    ) -> None:
        """`scaled_mm` for a 2:4 weight [N, K], as `sparsity.compress` gives it: `kept` is [N, K/2].

        The operands are both FP8, or of one dtype: INT8, float16 or bfloat16.
        """

    def matmul(
        self, out: Tensor, a: Operand, b: Operand, k: int, bias: Tensor | None, accumulate: bool, /
    ) -> None:
        """`out` [M, N] from the M lines of `a` and the N of `b`, each of `k` values.

        `bias` is 1-D. With `accumulate`, what `out` holds is added before the one rounding.
        """

    def grouped_mm(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        a_scales: Tensor | None,
        b_scales: Tensor | None,
        ends: Tensor,
        bias: Tensor | None,
        /,
    ) -> None:
        """`out` [M, N] from `a` [M, K] and `b` [E, K, N]. Group e ends before row `ends[e]`.

        The float32 scales are [M] and [E, N], either of which may have strides of 0; or block
        scales [M, ceil(K/128)] and [E, ceil(K/128), ceil(N/128)]; or None for 16-bit operands.
        `ends` is int32 or int64. A kernel clamps each between the one before it and M. Rows past
        the last end become zero. `bias` is [E, N].
        """

    def fused_moe(
        self,
        out: Tensor,
        x: Tensor,
        w13: Projection,
        w2: Projection,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        activation: str,
        /,
    ) -> None:
        """`out` [T, H] from `x` [T, H]. No size is 0.

        `topk_weights` is float32. `topk_ids` and `expert_map` are int32 or int64, and any value
        that names no local expert adds nothing, whatever its weight. Both weights have one dtype,
        and both have block scales or neither has.
        """

    def problems_mm(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        a_scales: Tensor,
        b_scales: Tensor,
        starts: Tensor,
        problem_sizes: Tensor,
        /,
    ) -> None:
        """vLLM's form of `grouped_mm`, for FP8 with scales [M] and [E, N].

        Group e has `problem_sizes[e, 0] + problem_sizes[e, 1] - N` rows from row `starts[e]`, which
        a kernel clamps to M. `starts` is int32 or int64. Rows in no group are left as they are.
        """

    def sort_choices(
        self, offsets: Tensor, tokens: Tensor, rows: Tensor, ids: Tensor, topk: int, /
    ) -> None:
        """Sort the flat `ids` stably. Every tensor is 1-D, and int32 or int64.

        `offsets` [E + 1] gets each expert's start and the total, `tokens` each sorted row's token,
        and `rows` each choice's sorted row, or the total if its id names no expert.
        """

    def describe_problems(
        self,
        first: Tensor,
        second: Tensor,
        starts: Tensor | None,
        ends: Tensor,
        sizes: tuple[int, int, int],
        swap: bool,
        /,
    ) -> None:
        """With m = `ends` - `starts` and `sizes` (c, n, k), write rows (m, c, k) and (m, k, n).

        `starts` is 0 if it is None. With `swap`, the first two columns change places.
        """

    def addmm(
        self, out: Tensor, bias: Tensor, mat1: Tensor, mat2: Tensor, beta: float, alpha: float, /
    ) -> None:
        """`out` = beta * `bias` + alpha * `mat1` @ `mat2`. `bias` is an [M, N] view, or `out`."""

    def reduce(self, reduction: Reduction, /) -> None:
        """Sum one axis of a tensor, with the steps before and after that `reduction` asks for."""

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

    def quantize_mx(self, x: Tensor, rows: Coded, columns: Coded | None, round_up: bool, /) -> None:
        """Write the stack `x` [B, M, K] to `rows`, and `x.mT` to `columns`.

        The codes' dtype names the format, as in `MX_ELEMENTS`. In a block that is not finite, each
        code is NaN, or 6 in E2M1. The spare nibble of an odd line of E2M1 is 0.
        """

    def quantize_hifloat8(
        self, x: Tensor, rows: Coded, columns: Coded | None, rule: ScaleRule, /
    ) -> None:
        """The same, dividing by one scale, which puts amax at `rule.highest`. Both get it."""

    def quantize_blocks(
        self, x: Tensor, rows: Coded, columns: Coded | None, tile: Tile, rule: ScaleRule, /
    ) -> None:
        """The same, as `quantize_tiles` would write E4M3 with a `tile` 128 long.

        With `columns` and a `tile` of one row, the scales' transposes are the contiguous ones.
        """

    def quantize_lines(self, x: Tensor, rows: Coded, columns: Coded, rule: ScaleRule, /) -> None:
        """The same, as `quantize_tiles` would write FP8 or INT8 with a scale for each line."""

    def quantize_groups(
        self,
        x: Tensor,
        ends: Tensor,
        rows: Coded,
        columns: Coded,
        scaling: str,
        rule: ScaleRule,
        round_up: bool,
        hadamard: bool,
        /,
    ) -> None:
        """The same for `x` [1, T, K] in any `scaling`, with `columns` in `token_blocks`.

        `ends` is as for `grouped_mm`. Under "line", each column has a scale for each group. The
        transposes of float32 scales are contiguous. With `hadamard`, the columns' blocks are
        transformed before they are quantized. Rows in no group are coded as zeros.
        """

    def grouped_matmul(
        self, out: Tensor, a: Operand, b: Operand, k: int, ends: Tensor, bias: Tensor | None, /
    ) -> None:
        """`grouped_mm` of two MX or two HiFloat8 sides, where `b` has E * N lines.

        Or of two "float32" sides, and then `b.data` is [E, N, K].
        """

    def grouped_gradient(
        self,
        out: Tensor,
        a: Operand,
        b: Operand,
        tokens: int,
        ends: Tensor | None,
        accumulate: bool,
        /,
    ) -> None:
        """`out` [G, M, N] from the M lines of `a` and the N of `b`, which `ends` splits in groups.

        Both sides are plain, in one dtype, or have one scaling. Codes are in `token_blocks`, and
        "line" scales are [lines, G]. Without `ends` there is one group, and nothing is padded.
        """
