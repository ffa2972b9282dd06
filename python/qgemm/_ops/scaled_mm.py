"""The scaled product: vLLM's two ops, and the private ones under `qgemm.scaled_mm`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._backends.protocol import BLOCK, ceil_div
from qgemm._ops import checks, epilogue, limits, outputs
from qgemm._ops.library import op

_OPERANDS = "Tensor a, Tensor b, Tensor a_scales, Tensor b_scales"
_OPTIONS = "Tensor? bias, Tensor? azp_adj, Tensor? azp, str? activation, bool fast_accum"


class Product(NamedTuple):
    """A product's inputs, in the order that backends take them."""

    a: Tensor
    b: Tensor
    a_scales: Tensor
    b_scales: Tensor
    bias: Tensor | None = None
    azp_adj: Tensor | None = None
    azp: Tensor | None = None
    activation: str | None = None
    fast_accum: bool = True


@op(f"cutlass_scaled_mm(Tensor! out, {_OPERANDS}, Tensor? bias=None) -> ()", starts_in_cpp=True)
def cutlass_scaled_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None = None,
) -> None:
    _check_matrix("a", a, "(M, K)")
    _write("cutlass_scaled_mm", out, Product(a, b, a_scales, b_scales, bias))


@op(
    f"cutlass_scaled_mm_azp(Tensor! out, {_OPERANDS}, Tensor azp_adj, Tensor? azp=None, "
    "Tensor? bias=None) -> ()",
    starts_in_cpp=True,
)
def cutlass_scaled_mm_azp(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    azp_adj: Tensor,
    azp: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    _check_matrix("a", a, "(M, K)")
    _write("cutlass_scaled_mm_azp", out, Product(a, b, a_scales, b_scales, bias, azp_adj, azp))


@op(f"_scaled_mm_out(Tensor! out, {_OPERANDS}, {_OPTIONS}) -> ()")
def scaled_mm_out(out: Tensor, *inputs: Any) -> None:
    _write("scaled_mm", out, Product(*inputs))


def _empty_result(out_dtype: torch.dtype, a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty((*a.shape[:-1], *b.shape[-1:]), dtype=out_dtype)


@op(f"_scaled_mm(ScalarType out_dtype, {_OPERANDS}, {_OPTIONS}) -> Tensor", fake=_empty_result)
def scaled_mm(out_dtype: torch.dtype, *inputs: Any) -> Tensor:
    checks.one_of("out_dtype", out_dtype, checks.FLOATS)
    product = _canonical(Product(*inputs))
    out = _empty_result(out_dtype, *inputs)
    _run("scaled_mm", out if out.dim() == 2 else out.flatten(0, -2), product)
    return out


def _write(name: str, out: Tensor, given: Product) -> None:
    product = _canonical(given)
    checks.dtype("out", out, checks.FLOATS)
    shape = (*given.a.shape[:-1], given.b.shape[1])
    if out.shape != shape:
        raise checks.bad_shape("out", out, f"shape {shape}", a=given.a, b=given.b)
    inputs = {key: value for key, value in given._asdict().items() if isinstance(value, Tensor)}
    outputs.check_writable({"out": out}, **inputs)
    with outputs.as_matrix(out, shape[-1]) as matrix:
        _run(name, matrix, product)


def _run(name: str, out: Tensor, product: Product) -> None:
    backend = _backends.select(name, out.device)
    if not out.numel():
        return
    if product.a_scales.dim() == 1:
        backend.scaled_mm(out, *product)
    else:
        a, b, a_scales, b_scales, bias = product[:5]
        backend.block_scaled_mm(out, a, b, a_scales, b_scales, bias, product.activation)


def _canonical(given: Product) -> Product:
    """Check the inputs, and return them as backends take them. Only block scales stay 2-D."""
    a, b, a_scales, b_scales, bias, azp_adj, azp, activation, fast_accum = given
    m, n, k = _checked_sizes(a, b)
    checks.one_of("activation", activation, epilogue.ACTIVATIONS)
    if azp_adj is not None:
        checks.dtype("a", a, checks.INT8, " when azp_adj is given")
        azp_adj = epilogue.column_sums("azp_adj", azp_adj, n)
    if azp is not None:
        if azp_adj is None:
            raise ValueError("azp is given without azp_adj, which must hold the column sums of b.")
        checks.dtype("azp", azp, checks.INT32)
        if not _is_per_row(azp, a, m):
            raise checks.bad_shape("azp", azp, f"shape ({m},) or ({m}, 1)", a=a)
        azp = epilogue.vector(azp)
    if a.dtype == torch.int8:
        limits.int8_sum("a", k, zero_points=azp_adj is not None)
    a_scales, b_scales = _canonical_scales(a, b, a_scales, b_scales, m)
    bias = epilogue.bias_vector(bias, n)
    a = a if a.dim() == 2 else a.reshape(m, k)
    return Product(a, b, a_scales, b_scales, bias, azp_adj, azp, activation, fast_accum)


def _check_matrix(name: str, tensor: Tensor, shape: str) -> None:
    if tensor.dim() != 2:
        raise checks.bad_shape(name, tensor, f"rank 2: {shape}")


def _checked_sizes(a: Tensor, b: Tensor) -> tuple[int, int, int]:
    checks.dtype("a", a, checks.CODES)
    checks.dtype("b", b, checks.kind_of(a), ", the same kind of code as a")
    if a.dim() < 2:
        raise checks.bad_shape("a", a, "rank 2 or more: (..., M, K)")
    _check_matrix("b", b, "(K, N)")
    m, k = limits.matrix("a", a.shape)
    rows, n = limits.matrix("b", b.shape)
    if rows != k:
        raise checks.bad_shape("b", b, f"shape ({k}, N)", a=a)
    limits.result("a", m, "b", n)
    return m, n, k


def _is_per_row(tensor: Tensor, a: Tensor, m: int) -> bool:
    rows = a.shape[:-1]
    return tensor.numel() == 1 or tensor.shape in ((m, 1), (m,), (*rows, 1), rows)


def _canonical_scales(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, m: int
) -> tuple[Tensor, Tensor]:
    """Where a pair of shapes fits both vector and block scales, the two mean the same."""
    checks.dtype("a_scales", a_scales, checks.FLOATS)
    checks.dtype("b_scales", b_scales, checks.FLOATS)
    a_scales, b_scales = epilogue.float32(a_scales), epilogue.float32(b_scales)
    k, n = b.shape
    a_vector = _is_per_row(a_scales, a, m)
    b_vector = b_scales.numel() == 1 or b_scales.shape in ((1, n), (n,), (n, 1))
    if a_vector and b_vector:
        return epilogue.vector(a_scales), epilogue.vector(b_scales)

    blocks = ceil_div(k, BLOCK)
    a_shape, b_shape = (*a.shape[:-1], blocks), (blocks, ceil_div(n, BLOCK))
    a_blocks, b_blocks = a_scales.shape in (a_shape, (m, blocks)), b_scales.shape == b_shape
    if a_blocks and b_blocks:
        checks.dtype("a", a, checks.FP8, " when a_scales and b_scales are block scales")
        return a_scales.reshape(m, blocks), b_scales

    choices = "one element, shape {} for per-{} scales, or shape {} for FP8 block scales"
    if not (a_vector or a_blocks):
        wanted = choices.format((*a.shape[:-1], 1), "token", a_shape)
        raise checks.bad_shape("a_scales", a_scales, wanted, a=a)
    if not (b_vector or b_blocks):
        wanted = choices.format((1, n), "channel", b_shape)
        raise checks.bad_shape("b_scales", b_scales, wanted, b=b)
    raise checks.half_block_scaled(("a_scales", a_scales, a_shape), ("b_scales", b_scales, b_shape))
