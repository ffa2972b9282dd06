"""The problems that a backend is handed, and the `Kernel` that solves one.

Their arguments are already checked. They are not empty, except that a GEMM's K may be 0. Tensors
may have any strides and offset; a backend copies those that its kernels cannot follow. It reports
each launch to `trace.kernel`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm._core.epilogue import NO_EPILOGUE, Epilogue, ExpertGate
from qgemm._core.formats import E4M3, E5M2, INT8, ROW_BLOCK, SQUARE_BLOCK, Format, ScaleRule
from qgemm._core.groups import DENSE, GroupLayout
from qgemm._core.operand import Operand
from qgemm._core.sources import Gate, Gather

ADDMM_KERNELS = ("descriptors", "pointers")
SCORINGS = ("softmax", "sigmoid")
LEAST_ACTUAL_SCALE = 1e-30
# Flexpoint's limit is a type's largest value, but for float16, where it is the one below.
FLEX_LIMITS = {
    torch.float32: torch.finfo(torch.float32).max,
    torch.bfloat16: torch.finfo(torch.bfloat16).max,
    torch.float16: 65472.0,
    torch.float8_e5m2: 57344.0,
    torch.float8_e4m3fn: 448.0,
    torch.float8_e4m3fnuz: 240.0,
}


class Kernel(NamedTuple):
    """A backend's `KERNELS` has one for each type of problem that it serves."""

    run: Callable[[Any], None]
    unsupported: Callable[[Any], str | None] = lambda problem: None  # the reason, for `explain`


class Gemm(NamedTuple):
    """`out` = epilogue(A @ B.T), in any pair of formats."""

    out: Tensor
    a: Operand
    b: Operand
    epilogue: Epilogue = NO_EPILOGUE
    groups: GroupLayout = DENSE
    fast_accum: bool = False  # whether FP8 accumulators may go past 128 of K unpromoted


@functools.cache
def is_w8a8(a: Format, b: Format) -> bool:
    """Whether 8-bit MMAs take the codes as they are, under vectors of scales or FP8 blocks."""
    elements, blocks = {a.element, b.element}, (a.block, b.block)
    if elements <= {E4M3, E5M2}:
        return blocks in ((None, None), (ROW_BLOCK, SQUARE_BLOCK))
    return elements == {INT8} and blocks == (None, None) and not b.zero_points


class Addmm(NamedTuple):
    """alpha * A @ B.T + beta * residual. Operands have no scales, and an FP8 `out` saturates."""

    gemm: Gemm
    kernel: str | None = None  # one of ADDMM_KERNELS, if the caller insists on it


class SumOrder(NamedTuple):
    """An order in which to add a row's squares, in float32.

    Runs of `width` values are dealt to the threads in turn, and each adds its own by fused
    multiply-adds. Neighbours are then joined by a tree, up to sums of 32 threads, and those sums
    are added from the first to the last.
    """

    width: int  # it divides K
    threads: int
    paired: bool = False  # a run is first summed apart, by pairs: fma(a, a, b * b)


class Norm(NamedTuple):
    """sum * rsqrt(mean(sum ** 2) + eps) * weight, in float32, where sum = x + addend + residual.

    The roundings and the order are for vLLM's ops, which differ in them. With an `addend`, nothing
    is rounded and there is no order.
    """

    weight: Tensor  # [K], of any float dtype
    eps: float
    residual: Tensor | None = None  # [M, K], of any float dtype; gets the sum
    rounds_sum: bool = True  # to the dtype of `residual`
    rounds_normal: bool = False  # to that of x, before the weight multiplies it
    rounds_result: bool = False  # to that of x
    order: SumOrder | None = None  # that kernels follow; the reference adds in float64
    addend: Tensor | None = None  # of the dtype of x, and then both are contiguous


class Glu(NamedTuple):
    """activation(gate) * up, in float32, where x is [M, 2K]: the gate, and then up."""

    activation: str
    rounds: bool = False  # "silu" only: it, and then the product, round to the dtype of x


class Quantize(NamedTuple):
    """Write `x` to `rows`, and `x.mT` to `columns`, in the format of those operands.

    `x` is a matrix [M, K], or a stack [B, M, K] whose outputs have contiguous codes. It is a stack
    if there are `columns`, and a matrix if it is `static` or has zero points or a `scale_ub`.

    With a `prologue`, its values are what is quantized, and `x` is a matrix. `rows` then has the
    dtype of `x` and no scales, or it is E4M3 or INT8 over its whole range, with one static scale
    or with a dynamic one for each row, or each 64 or 128 of it.

    A `global_scale` is given, and divides `x` first.
    In an MX block that is not finite, each code is NaN, or 6 in E2M1.
    """

    x: Tensor
    rows: Operand
    rule: ScaleRule
    static: bool = False  # the scales and zero points are given: multiply by the reciprocals
    scale_ub: Tensor | None = None
    round_up: bool = True  # how MX picks its exponents
    columns: Operand | None = None  # float32 scales of one row each are column-major, in both
    # "along_k", for a stack of one: how `columns` is grouped. Rows in no group are coded as zeros.
    groups: GroupLayout = DENSE
    hadamard: bool = False  # whether grouped MX `columns` are transformed first
    prologue: Norm | Glu | None = None
    source: Gather | Gate | None = None  # with groups: what is quantized in place of `x`


class Moe(NamedTuple):
    """`out` [T, H] from `x` [T, H]: the layer that `qgemm.fused_moe` documents. No size is 0."""

    out: Tensor
    x: Tensor
    x_format: Format | None  # what each GEMM's input is quantized to; None leaves it in 16 bits
    w13: Operand  # [E, 2I, H], or [E, I, H] if the experts have no gate
    w2: Operand  # [E, H, I], of the same element; its groups may differ
    w13_bias: Tensor | None  # [E, 2I]
    w2_bias: Tensor | None  # [E, H]
    gate: ExpertGate
    topk_weights: Tensor  # float32
    # int32 or int64. A value that names no local expert adds nothing, whatever its weight.
    topk_ids: Tensor
    expert_map: Tensor | None
    weighted_inputs: bool = False  # whether `topk_weights` multiply the experts' inputs instead


class Sort(NamedTuple):
    """A stable sort of the router's flat `ids`. Every tensor is 1-D, and int32 or int64."""

    offsets: Tensor  # [E + 1]: gets each expert's start, and the total
    tokens: Tensor  # gets each sorted row's token, and -1 past the total
    rows: Tensor  # gets each choice's sorted row, or the count of choices if it names no expert
    ids: Tensor
    topk: int
    experts: Tensor | None = None  # gets each sorted row's expert, up to the total


class Route(NamedTuple):
    """After `sort`, write the problem sizes of an MoE layer's two GEMMs.

    With m = `ends` - `starts` and `sizes` (c, n, k), their rows are (m, c, k) and (m, k, n).
    """

    first: Tensor
    second: Tensor
    starts: Tensor | None  # None is 0
    ends: Tensor
    sizes: tuple[int, int, int]
    swap: bool  # whether the first two columns change places
    sort: Sort | None = None


class Router(NamedTuple):
    """The choices that `qgemm.fused_router` documents. A NaN counts as the highest key.

    Without a `score_bias` the keys are the logits, whose order the scores could lose by rounding.
    """

    weights: Tensor  # float32 [T, topk], contiguous as `ids` is
    ids: Tensor  # int32
    x: Tensor  # [T, H], or without a `weight` the logits [T, E]
    weight: Tensor | None  # [E, H]
    scoring: str  # one of SCORINGS
    logit_bias: Tensor | None
    score_bias: Tensor | None
    groups: int
    topk_groups: int
    renormalize: bool  # divide by the chosen scores' sum, or by 2^-126 if that is more
    scale: float

    @property
    def experts(self) -> int:
        return self.x.shape[1] if self.weight is None else len(self.weight)


class Callback(NamedTuple):
    """A caller's function of a tile and of `args`."""

    name: str  # the argument that brought it, for errors
    fn: Callable[..., Any]
    args: tuple[Any, ...] = ()
    unspecialised: tuple[int, ...] = ()  # indices into `args`
    shrink: int = 1  # the power of two that it divides the last axis by

    @property
    def is_jitted(self) -> bool:
        """Whether `triton.jit` made `fn`, for its compiler or for its interpreter."""
        return type(self.fn).__module__.startswith("triton.")


class Reduce(NamedTuple):
    """`y` = the sum of `x` over `dim`, with the steps of docs/ops.md that are asked for.

    K's splits are summed by `Reduce(out, parts, 0)`, and experts are combined by
    `Reduce(out, x, 1, mask[:, :, None], weights[:, :, None])`.
    """

    y: Tensor  # rank 2, not empty; float32, 16-bit or FP8, as is x
    x: Tensor  # rank 3
    dim: int  # 0, 1 or 2
    mask: Tensor | None = None  # rank 3, and each size is that of x or 1
    scale: Tensor | None = None  # the same
    x_mxscale: Tensor | None = None  # uint8
    # This and the next three are [1], or [B] for B batches: equal runs of the rows of y.
    x_scale: Tensor | None = None
    expected_scale: Tensor | None = None
    actual_scale: Tensor | None = None  # float32
    checksum_scale: Tensor | None = None  # int32
    saturate_inf: bool = False
    y_mxscale: Tensor | None = None  # uint8
    # With dim 1, and no mask or scale: int64 [rows, terms], those that each row sums of its own.
    picks: Tensor | None = None
    first: Callback | None = None  # applied to the sum
    second: Callback | None = None  # applied before the store; never with `y_mxscale`


Problem = Gemm | Addmm | Quantize | Moe | Route | Router | Reduce
