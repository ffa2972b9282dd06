"""`scaled_mm`: a W8A8 GEMM of codes that the caller has quantized."""

from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks, limits
from qgemm._core.epilogue import Epilogue
from qgemm._core.formats import BLOCK
from qgemm._core.groups import DENSE
from qgemm._core.operand import Operand
from qgemm._core.problems import Gemm
from qgemm._core.sizes import ceil_div
from qgemm._ops import arguments, outputs
from qgemm._ops.arguments import BY_ROW, BY_ROW_BLOCK, BY_SQUARE_BLOCK
from qgemm._ops.library import op

OPERANDS = "Tensor a, Tensor b, Tensor a_scales, Tensor b_scales"
_OPTIONS = "Tensor? bias, Tensor? azp_adj, Tensor? azp, str? activation, bool fast_accum"
_TENSORS = ("a", "b", "a_scales", "b_scales", "bias", "azp_adj", "azp")


def scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: Tensor | None = None,
    *,
    azp_adj: Tensor | None = None,
    azp: Tensor | None = None,
    activation: str | None = None,
    fast_accum: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """Compute `activation(a_scales * b_scales * (a @ b - azp * azp_adj) + bias)`, rounded once.

    Args:
        a: FP8 or INT8 codes, [..., M, K].
        b: Codes of the same kind, [K, N]. Column-major (`weight.t()`) needs no copy.
        a_scales: One element, one for each row, or [..., M, ceil(K/128)] for FP8 block scales.
        b_scales: One element, one for each column, or [ceil(K/128), ceil(N/128)].
        out_dtype: bfloat16, float16 or float32. `out`, if given, keeps its own dtype.
        bias: [N], of any float dtype.
        azp_adj: INT8 only, int32 [N]: the column sums of `b`. Without `azp`, those sums times
            the one zero point of `a`.
        azp: The int32 zero point of each row of `a`.
        activation: one that docs/epilogues.md lists, such as "gelu", applied in float32.
        fast_accum: If False, FP8 accumulators move from the tensor cores to float32 every 128 of K.
        out: Where to write the result, [..., M, N].
    """
    operands = (a, b, a_scales, b_scales, bias, azp_adj, azp, activation, fast_accum)
    if out is None:
        return _SCALED_MM(out_dtype, *operands)
    _SCALED_MM_OUT(out, *operands)
    return out


def _empty_result(out_dtype: torch.dtype, a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty((*a.shape[:-1], *b.shape[-1:]), dtype=out_dtype)


@op(f"_scaled_mm(ScalarType out_dtype, {OPERANDS}, {_OPTIONS}) -> Tensor", fake=_empty_result)
def _scaled_mm(out_dtype: torch.dtype, *inputs: Any) -> Tensor:
    checks.one_of("out_dtype", out_dtype, checks.FLOATS)
    m, n, a, b, epilogue = _canonical(*inputs[:-1])
    flat = inputs[0].dim() == 2
    out = a.data.new_empty(m, n, dtype=out_dtype) if flat else _empty_result(out_dtype, *inputs)
    dispatcher = _backends.select("scaled_mm", out.device)
    if m and n:
        dispatcher.run(Gemm(out if flat else out.view(m, n), a, b, epilogue, DENSE, inputs[-1]))
    return out


@op(f"_scaled_mm_out(Tensor! out, {OPERANDS}, {_OPTIONS}) -> ()")
def _scaled_mm_out(out: Tensor, *inputs: Any) -> None:
    write("scaled_mm", out, *inputs)


_SCALED_MM = torch.ops.qgemm._scaled_mm.default
_SCALED_MM_OUT = torch.ops.qgemm._scaled_mm_out.default


def write(name: str, out: Tensor, *inputs: Any) -> None:
    m, n, a, b, epilogue = _canonical(*inputs[:-1])
    checks.dtype("out", out, checks.FLOATS)
    shape = (*inputs[0].shape[:-1], n)
    if out.shape != shape:
        raise checks.bad_shape("out", out, f"shape {shape}", a=inputs[0], b=inputs[1])
    outputs.check_writable({"out": out}, **dict(zip(_TENSORS, inputs, strict=False)))
    dispatcher = _backends.select(name, out.device)
    if m and n:
        matrix = outputs.as_matrix(out, n)
        dispatcher.run(Gemm(matrix, a, b, epilogue, DENSE, inputs[-1]))
        outputs.write_back(out, matrix)


def _canonical(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    azp_adj: Tensor | None,
    azp: Tensor | None,
    activation: str | None,
) -> tuple[int, int, Operand, Operand, Epilogue]:
    """Check the inputs, and return M, N and the parts of the problem."""
    m, n, k = _checked_sizes(a, b)
    checks.one_of("activation", activation, arguments.EPILOGUE_ACTIVATIONS)
    if azp_adj is not None:
        checks.dtype("a", a, checks.INT8, " when azp_adj is given")
        azp_adj = arguments.column_sums("azp_adj", azp_adj, n)
    if azp is not None:
        if azp_adj is None:
            raise ValueError("azp is given without azp_adj, which must hold the column sums of b.")
        checks.dtype("azp", azp, checks.INT32)
        if not _is_per_row(azp, a, m):
            raise checks.bad_shape("azp", azp, f"shape ({m},) or ({m}, 1)", a=a)
        azp = arguments.vector(azp)
    if a.dtype == torch.int8:
        limits.int8_sum("a", k, zero_points=azp_adj is not None)
    a_scales, b_scales, blocks = _canonical_scales(a, b, a_scales, b_scales, m, n, k)
    a_formats, b_formats = (BY_ROW_BLOCK, BY_SQUARE_BLOCK) if blocks else (BY_ROW, BY_ROW)
    left = Operand(a_formats[a.dtype], a if a.dim() == 2 else a.reshape(m, k), a_scales, k, azp)
    right = Operand(b_formats[b.dtype], b.t(), b_scales, k)
    return m, n, left, right, Epilogue(arguments.bias_vector(bias, n), activation, azp_adj)


def check_matrix(name: str, tensor: Tensor, shape: str) -> None:
    if tensor.dim() != 2:
        raise checks.bad_shape(name, tensor, f"rank 2: {shape}")


def _checked_sizes(a: Tensor, b: Tensor) -> tuple[int, int, int]:
    checks.dtype("a", a, checks.CODES)
    checks.dtype("b", b, checks.kind_of(a), ", the same kind of code as a")
    if a.dim() < 2:
        raise checks.bad_shape("a", a, "rank 2 or more: (..., M, K)")
    check_matrix("b", b, "(K, N)")
    m, k = limits.matrix("a", a.shape)
    rows, n = limits.matrix("b", b.shape)
    if rows != k:
        raise checks.bad_shape("b", b, f"shape ({k}, N)", a=a)
    limits.result("a", m, "b", n)
    return m, n, k


def _is_per_row(tensor: Tensor, a: Tensor, m: int) -> bool:
    if tensor.shape in ((m, 1), (m,)) or tensor.numel() == 1:
        return True
    return tensor.shape in ((*a.shape[:-1], 1), a.shape[:-1])


def _canonical_scales(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, m: int, n: int, k: int
) -> tuple[Tensor, Tensor, bool]:
    """The scales, and whether they are blocks'. Shapes that fit either way mean the same."""
    checks.dtype("a_scales", a_scales, checks.FLOATS)
    checks.dtype("b_scales", b_scales, checks.FLOATS)
    a_scales, b_scales = arguments.float32(a_scales), arguments.float32(b_scales)
    a_vector = _is_per_row(a_scales, a, m)
    b_vector = b_scales.numel() == 1 or b_scales.shape in ((1, n), (n,), (n, 1))
    if a_vector and b_vector:
        return arguments.vector(a_scales), arguments.vector(b_scales), False

    blocks = ceil_div(k, BLOCK)
    a_shape, b_shape = (*a.shape[:-1], blocks), (blocks, ceil_div(n, BLOCK))
    a_blocks, b_blocks = a_scales.shape in (a_shape, (m, blocks)), b_scales.shape == b_shape
    if a_blocks and b_blocks:
        checks.dtype("a", a, checks.FP8, " when a_scales and b_scales are block scales")
        return (
            a_scales if a_scales.shape == (m, blocks) else a_scales.reshape(m, blocks),
            b_scales.t(),
            True,
        )

    choices = "one element, shape {} for per-{} scales, or shape {} for FP8 block scales"
    if not (a_vector or a_blocks):
        wanted = choices.format((*a.shape[:-1], 1), "token", a_shape)
        raise checks.bad_shape("a_scales", a_scales, wanted, a=a)
    if not (b_vector or b_blocks):
        wanted = choices.format((1, n), "channel", b_shape)
        raise checks.bad_shape("b_scales", b_scales, wanted, b=b)
    raise checks.half_block_scaled(("a_scales", a_scales, a_shape), ("b_scales", b_scales, b_shape))
