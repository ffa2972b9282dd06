"""`GroupLayout`: how a GEMM is divided into groups, which only the device knows the sizes of."""

from typing import Literal, NamedTuple

from torch import Tensor

from qgemm._core.formats import BLOCK, Format

HADAMARD = 16  # tokens that the random Hadamard transform mixes
HADAMARD_SIGNS = 0xD7E8  # bit i negates token i


class GroupLayout(NamedTuple):
    """`offsets` is int32 or int64, [E]. Kernels clamp what it says to the tensors' sizes.

    | kind | A, B, out | group e |
    |---|---|---|
    | "dense" | [M, K], [N, K], [M, N] | |
    | "offsets" | [M, K], [E, N, K], [M, N] | ends before row `offsets[e]`; later rows become 0 |
    | "problem_sizes" | the same | starts at row `offsets[e]`; other rows are left as they are |
    | "along_k" | [M, K], [N, K], [E, M, N] | ends before column `offsets[e]` |
    | "batched" | [E, M, K], [E, N, K], [E, M, N] | is matrix e |
    | "masked" | the same | is its first `counts[e]` rows; other rows are left as they are |

    Under "batched" and "masked", scales and zero points have the axis E too, and their full shape.
    Only "dense" and "batched" have more in their epilogue than a bias, or codes without scales.

    Under "problem_sizes", group e has `problem_sizes[e, 0] + problem_sizes[e, 1] - N` rows. With
    `strides`, the three tensors are contiguous. The group starts at element `offsets[e] * K` of A,
    `e * N * K` of B and `offsets[e] * N` of out, and steps by its strides from there. Its scales
    are still those of the rows from `offsets[e]` on.

    Under "along_k", K counts tokens, and without `offsets` there is one group. With them, codes
    are padded as `padded_length` says, and "row" scales are [rows, E].
    """

    kind: Literal["dense", "offsets", "problem_sizes", "along_k", "batched", "masked"]
    offsets: Tensor | None = None
    problem_sizes: Tensor | None = None  # int32 [E, 3]
    strides: tuple[Tensor, Tensor, Tensor] | None = None  # between the rows of A, B and out; [E]
    # How an error begins, in the caller's terms, if a group's end is out of place.
    blame: str = "offsets[{group}] is {end}"
    counts: Tensor | None = None  # int32 or int64 [E], which kernels clamp to between 0 and M
    expected_rows: int = 0  # a guess of their mean, if there is one


DENSE = GroupLayout("dense")
BATCHED = GroupLayout("batched")
GROUP_SPLIT = "group_split ends group {group} before row {end}"


def block_length(format: Format) -> int:
    """The tokens that each group along K is padded to a multiple of."""
    return BLOCK if format.block is None else format.block[1]


def padded_length(format: Format, tokens: int, groups: int) -> int:
    """The K of `tokens` that are quantized along K in groups.

    No block may mix two groups, so each group starts a new one. With blocks of B tokens, group g
    starts at block `start // B + g`, of `T // B + G`. That takes no sum over the groups before it,
    and the host knows the size. The padding is zeros, as are the blocks left over.
    """
    length = block_length(format)
    return (tokens // length + groups) * length
