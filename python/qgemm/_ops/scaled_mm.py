"""`scaled_mm`: a W8A8 GEMM of codes that the caller has quantized."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks, limits
from qgemm._core.epilogue import Epilogue
from qgemm._core.formats import BLOCK
from qgemm._core.groups import BATCHED, DENSE, GroupLayout
from qgemm._core.operand import Operand
from qgemm._core.problems import Gemm
from qgemm._core.sizes import ceil_div
from qgemm._ops import arguments, outputs
from qgemm._ops.arguments import BY_ROW, BY_ROW_BLOCK, BY_SQUARE_BLOCK
from qgemm._ops.library import op

OPERANDS = "Tensor a, Tensor b, Tensor a_scales, Tensor b_scales"
# torch leaves out the last arguments where they have their defaults, so those cost a call nothing.
_INPUTS = (
    "Tensor a, Tensor b, Tensor? a_scales, Tensor? b_scales, bool fast_accum=True, "
    "Tensor? bias=None, Tensor? azp_adj=None, Tensor? azp=None, str? activation=None, "
    "Tensor? row_bias=None, Tensor? residual=None, Tensor? out_scale=None"
)
_NAMES = tuple(each.split()[1].partition("=")[0] for each in _INPUTS.split(", "))
_IS_TENSOR = tuple(each.startswith("Tensor") for each in _INPUTS.split(", "))
RESULTS = checks.FLOATS + checks.FP8 + checks.INT32
_Parts = tuple[Operand, Operand, Epilogue, GroupLayout, bool]


def scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor | None = None,
    b_scales: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: Tensor | None = None,
    *,
    azp_adj: Tensor | None = None,
    azp: Tensor | None = None,
    activation: str | None = None,
    fast_accum: bool = True,
    out: Tensor | None = None,
    row_bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_scale: Tensor | None = None,
) -> Tensor:
    """Compute this in float32, and round it once:

        scaled = a_scales * b_scales * (a @ b - azp * azp_adj)
        out = (activation(scaled + bias + row_bias) + residual) / out_scale

    With a batch of weights, each scale, bias and zero point may have the axis B first. One that
    does not serves every matrix.

    Args:
        a: FP8 or INT8 codes, [..., M, K].
        b: Codes of the same kind, [K, N], or [B, K, N] for `a` [B, M, K]. Column-major
            (`weight.mT`) needs no copy.
        a_scales: One element, one for each row, or [..., M, ceil(K/128)] for FP8 block scales.
            None is 1.
        b_scales: One element, one for each column, or [ceil(K/128), ceil(N/128)]. None is 1.
        out_dtype: bfloat16, float16 or float32; FP8, which saturates; or int32, for INT8 with no
            scales, biases, activation or residual. `out`, if given, keeps its own dtype.
        bias: [N], of any float dtype.
        azp_adj: INT8 only, int32 [N]: the column sums of `b`. Without `azp`, those sums times
            the one zero point of `a`.
        azp: The int32 zero point of each row of `a`.
        activation: one that docs/epilogues.md lists, such as "gelu", applied in float32.
        fast_accum: If False, FP8 accumulators move from the tensor cores to float32 every 128 of K.
        out: Where to write the result, [..., M, N].
        row_bias: [..., M], of any float dtype.
        residual: [..., M, N], of any float dtype. It may be `out`.
        out_scale: One element, for an FP8 result only. None is 1.
    """
    inputs: tuple[Any, ...] = a, b, a_scales, b_scales, fast_accum, bias, azp_adj, azp, activation
    if row_bias is not None or residual is not None or out_scale is not None:
        inputs += row_bias, residual, out_scale
    if out is None:
        return _SCALED_MM(out_dtype, *inputs)
    _SCALED_MM_OUT(out, *inputs)
    return out


def empty_result(out_dtype: torch.dtype, a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty((*a.shape[:-1], *b.shape[-1:]), dtype=out_dtype)


@op(f"_scaled_mm(ScalarType out_dtype, {_INPUTS}) -> Tensor", fake=empty_result)
def _scaled_mm(out_dtype: torch.dtype, *inputs: Any) -> Tensor:
    checks.one_of("out_dtype", out_dtype, RESULTS)
    shape, parts = canonical(out_dtype, *inputs)
    as_given = parts[0].data is inputs[0]
    if as_given:
        out = inputs[0].new_empty(*shape, dtype=out_dtype)
    else:
        out = empty_result(out_dtype, *inputs)
    dispatcher = _backends.select("scaled_mm", out.device)
    if 0 not in shape:
        dispatcher.run(Gemm(out if as_given else out.view(shape), *parts))
    return out


@op(f"_scaled_mm_out(Tensor! out, {_INPUTS}) -> ()")
def _scaled_mm_out(out: Tensor, *inputs: Any) -> None:
    write("scaled_mm", RESULTS, out, *inputs)


_SCALED_MM = torch.ops.qgemm._scaled_mm.default
_SCALED_MM_OUT = torch.ops.qgemm._scaled_mm_out.default


def write(name: str, dtypes: Sequence[torch.dtype], out: Tensor, *inputs: Any) -> None:
    """The op `name`, whose `out` may have one of `dtypes`."""
    checks.dtype("out", out, dtypes)
    shape, (a, b, epilogue, groups, fast_accum) = canonical(out.dtype, *inputs)
    as_given = a.data is inputs[0]
    wanted = shape if as_given else (*inputs[0].shape[:-1], shape[-1])
    if out.shape != wanted:
        raise checks.bad_shape("out", out, f"shape {wanted}", a=inputs[0], b=inputs[1])
    read = dict(itertools.compress(zip(_NAMES, inputs, strict=False), _IS_TENSOR))
    if in_place := epilogue.residual is not None and outputs.is_same(out, read["residual"]):
        del read["residual"]
    outputs.check_writable({"out": out}, **read)
    dispatcher = _backends.select(name, out.device)
    if 0 not in shape:
        target = out if as_given else outputs.as_matrix(out, shape[1])
        if in_place and out.dtype in checks.FLOATS:  # or it has been widened already
            epilogue = epilogue._replace(residual=target)
        dispatcher.run(Gemm(target, a, b, epilogue, groups, fast_accum))
        outputs.write_back(out, target)


def canonical(
    out_dtype: torch.dtype,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor | None,
    b_scales: Tensor | None,
    fast_accum: bool = True,
    bias: Tensor | None = None,
    azp_adj: Tensor | None = None,
    azp: Tensor | None = None,
    activation: str | None = None,
    row_bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_scale: Tensor | None = None,
) -> tuple[tuple[int, ...], _Parts]:
    """Check the inputs, and return the problem's shape, (M, N) or (B, M, N), and its parts."""
    shape, k = _checked_sizes(a, b)
    if activation is not None:
        checks.one_of("activation", activation, arguments.EPILOGUE_ACTIVATIONS)
    if out_dtype == torch.int32:
        floats = {"a_scales": a_scales, "b_scales": b_scales, "bias": bias, "row_bias": row_bias}
        _check_integers(a, **floats, activation=activation, residual=residual)
    if azp_adj is not None:
        checks.dtype("a", a, checks.INT8, " when azp_adj is given")
        checks.dtype("azp_adj", azp_adj, checks.INT32)
        azp_adj = _per_column("azp_adj", azp_adj, shape)
    if azp is not None:
        if azp_adj is None:
            raise ValueError("azp is given without azp_adj, which must hold the column sums of b.")
        checks.dtype("azp", azp, checks.INT32)
        azp = _per_row("azp", azp, a, shape, shared=True)
    if a.dtype == torch.int8:
        limits.int8_sum("a", k, zero_points=azp_adj is not None)
    a_scales, b_scales, blocks = _canonical_scales(a, b, a_scales, b_scales, shape, k)
    if bias is not None:
        bias = _per_column("bias", arguments.addend("bias", bias), shape)
    if row_bias is not None:
        row_bias = _per_row("row_bias", arguments.addend("row_bias", row_bias), a, shape)
    if residual is not None:
        residual = _residual(residual, a, b, shape)
    if out_scale is not None or out_dtype in checks.FP8:
        out_scale = _out_scale(out_scale, out_dtype, a)

    a_formats, b_formats = (BY_ROW_BLOCK, BY_SQUARE_BLOCK) if blocks else (BY_ROW, BY_ROW)
    weights, groups = (b.t(), DENSE) if len(shape) == 2 else (b.mT, BATCHED)
    tokens = a if a.dim() == len(shape) else a.reshape(shape[0], k)
    left = Operand(a_formats[a.dtype], tokens, a_scales, k, azp)
    right = Operand(b_formats[b.dtype], weights, b_scales, k)
    epilogue = Epilogue(bias, activation, azp_adj, residual, 1.0, 1.0, row_bias, out_scale)
    return shape, (left, right, epilogue, groups, fast_accum)


def check_matrix(name: str, tensor: Tensor, shape: str) -> None:
    if tensor.dim() != 2:
        raise checks.bad_shape(name, tensor, f"rank 2: {shape}")


def _checked_sizes(a: Tensor, b: Tensor) -> tuple[tuple[int, ...], int]:
    checks.dtype("a", a, checks.CODES)
    checks.dtype("b", b, checks.kind_of(a), ", the same kind of code as a")
    if a.dim() < 2:
        raise checks.bad_shape("a", a, "rank 2 or more: (..., M, K)")
    m, k = limits.matrix("a", a.shape)
    shape: tuple[int, ...]
    if b.dim() == 2:
        rows, n = limits.matrix("b", b.shape)
        shape = m, n
    elif b.dim() == a.dim() == 3 and len(b) == len(a):
        limits.stack("b", b.shape)
        _, rows, n = b.shape
        shape = *a.shape[:2], n
    else:
        rows = -1
    if rows != k:
        batch = f", or ({len(a)}, {k}, N) for a batch" if a.dim() == 3 else ""
        raise checks.bad_shape("b", b, f"shape ({k}, N){batch}", a=a)
    limits.result("a", m, "b", n)
    return shape, k


def _check_integers(a: Tensor, **floats: object) -> None:
    checks.dtype("a", a, checks.INT8, " when the result is int32")
    for name, given in floats.items():
        if given is not None:
            raise ValueError(f"{name} is given. It must be None when the result is int32.")


def _residual(residual: Tensor, a: Tensor, b: Tensor, shape: tuple[int, ...]) -> Tensor:
    residual, wanted = arguments.addend("residual", residual), (*a.shape[:-1], shape[-1])
    if residual.shape == shape:
        return residual
    if residual.shape != wanted:
        raise checks.bad_shape("residual", residual, f"shape {wanted}, as the result has", a=a, b=b)
    return residual.reshape(shape)


def _out_scale(given: Tensor | None, out_dtype: torch.dtype, a: Tensor) -> Tensor:
    if given is None:
        return a.new_ones(1, dtype=torch.float32)
    if out_dtype not in checks.FP8:
        raise ValueError(
            f"out_scale is given, and the result has dtype {out_dtype}. It must be None unless "
            f"that is {checks.either(checks.FP8)}."
        )
    return arguments.float32(checks.scalar("out_scale", given, checks.FLOATS))


def _per_column(name: str, given: Tensor, shape: tuple[int, ...]) -> Tensor:
    if len(shape) == 2:
        return arguments.per_column(name, given, shape[1])
    count, _, n = shape
    if (found := _in_batch(given, count, (1, n), False)) is None:
        raise checks.bad_shape(name, given, f"shape ({n},) or ({count}, {n}): one for each channel")
    return found


def _per_row(
    name: str, given: Tensor, a: Tensor, shape: tuple[int, ...], shared: bool = False
) -> Tensor:
    if (found := _by_row(given, a, shape, shared)) is None:
        rows = shape[:-1]
        raise checks.bad_shape(name, given, f"shape {rows} or {(*rows, 1)}", a=a)
    return found


def _by_row(given: Tensor, a: Tensor, shape: tuple[int, ...], shared: bool) -> Tensor | None:
    """A value for each row, or None if it is not that. If `shared`, one value may serve them."""
    if len(shape) == 3:
        return _in_batch(given, shape[0], (shape[1], 1), shared)
    m = shape[0]
    fits = given.shape in ((m, 1), (m,)) or (shared and given.numel() == 1)
    if fits or given.shape in ((*a.shape[:-1], 1), a.shape[:-1]):
        return arguments.vector(given)
    return None


def _by_column(scales: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    n = shape[-1]
    if len(shape) == 3:
        return _in_batch(scales, shape[0], (1, n), True)
    fits = scales.shape in ((1, n), (n,), (n, 1)) or scales.numel() == 1
    return arguments.vector(scales) if fits else None


def _in_batch(given: Tensor, count: int, vector: tuple[int, int], shared: bool) -> Tensor | None:
    """A [B, M] or [B, N] view of a `vector`, (M, 1) or (1, N), for each matrix or for them all."""
    shape, size = given.shape, vector[0] * vector[1]
    if shape in ((count, size), (count, *vector), (count, size, 1)):
        return given.view(count, size)
    if shape in ((size,), vector, (1, *vector)):
        return given.view(size).expand(count, size)
    if shared and (shape == (count, 1, 1) or given.numel() == 1):
        return given.view(given.numel(), 1).expand(count, size)
    return None


def _canonical_scales(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor | None,
    b_scales: Tensor | None,
    shape: tuple[int, ...],
    k: int,
) -> tuple[Tensor | None, Tensor | None, bool]:
    """The scales, and whether they are blocks'. Shapes that fit either way mean the same."""
    a_vector = b_vector = None
    if a_scales is not None:
        if a_scales.dtype != torch.float32:
            a_scales = _widened("a_scales", a_scales)
        a_vector = _by_row(a_scales, a, shape, True)
    if b_scales is not None:
        if b_scales.dtype != torch.float32:
            b_scales = _widened("b_scales", b_scales)
        b_vector = _by_column(b_scales, shape)
    if (a_vector is not None or a_scales is None) and (b_vector is not None or b_scales is None):
        return a_vector, b_vector, False

    *batch, m, n = shape
    blocks = ceil_div(k, BLOCK)
    a_shape, b_shape = (*a.shape[:-1], blocks), (*batch, blocks, ceil_div(n, BLOCK))
    flat = (*batch, m, blocks)
    a_blocks = a_scales is not None and a_scales.shape in (a_shape, flat)
    b_blocks = b_scales is not None and b_scales.shape == b_shape
    choices = "one element, shape {} for per-{} scales, or shape {} for FP8 block scales"
    if a_scales is not None and a_vector is None and not a_blocks:
        wanted = choices.format((*a.shape[:-1], 1), "token", a_shape)
        raise checks.bad_shape("a_scales", a_scales, wanted, a=a)
    if b_scales is not None and b_vector is None and not b_blocks:
        wanted = choices.format((*batch, 1, n), "channel", b_shape)
        raise checks.bad_shape("b_scales", b_scales, wanted, b=b)
    if a_scales is None or b_scales is None:
        name, own = ("a_scales", a_shape) if a_scales is None else ("b_scales", b_shape)
        raise ValueError(f"{name} is None. Beside block scales it must have shape {own}.")
    if not (a_blocks and b_blocks):
        pair = ("a_scales", a_scales, a_shape), ("b_scales", b_scales, b_shape)
        raise checks.half_block_scaled(*pair)
    checks.dtype("a", a, checks.FP8, " when a_scales and b_scales are block scales")
    a_scales = a_scales if a_scales.shape == flat else a_scales.reshape(flat)
    return a_scales, b_scales.mT if batch else b_scales.t(), True


def _widened(name: str, scales: Tensor) -> Tensor:
    checks.dtype(name, scales, checks.FLOATS)
    return scales.float()
