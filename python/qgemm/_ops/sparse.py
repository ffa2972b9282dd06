"""vLLM's ops for weights with 2:4 sparsity."""

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._backends import sparsity
from qgemm._ops import checks, epilogue, limits, outputs
from qgemm._ops.library import op


def check_weight(name: str, weight: Tensor) -> None:
    checks.dtype(name, weight, checks.OPERANDS)
    if weight.dim() != 2 or weight.shape[1] % sparsity.GROUP:
        raise checks.bad_shape(name, weight, "shape (N, K), where K is a multiple of 4")
    limits.matrix(name, weight.shape)


def compressed_size(bt_nzs: Tensor, bt_meta: Tensor) -> tuple[int, int]:
    """Check the two parts of a compressed weight, and return its N and K."""
    checks.dtype("bt_nzs", bt_nzs, checks.OPERANDS)
    checks.dtype("bt_meta", bt_meta, (torch.uint8,))
    if bt_nzs.dim() != 2 or bt_nzs.shape[1] % 2:
        raise checks.bad_shape("bt_nzs", bt_nzs, "shape (N, K/2), where K is a multiple of 4")
    n, half = bt_nzs.shape
    limits.matrix("bt_nzs, decompressed,", (n, 2 * half))
    shape = sparsity.meta_shape(n, 2 * half)
    if bt_meta.shape != shape:
        raise checks.bad_shape("bt_meta", bt_meta, f"shape {shape}", bt_nzs=bt_nzs)
    return n, 2 * half


def _empty_parts(a: Tensor) -> list[Tensor]:
    check_weight("a", a)
    n, k = a.shape
    return [a.new_empty(n, k // 2), a.new_empty(sparsity.meta_shape(n, k), dtype=torch.uint8)]


@op("cutlass_sparse_compress(Tensor a) -> Tensor[]", fake=_empty_parts)
def cutlass_sparse_compress(a: Tensor) -> list[Tensor]:
    check_weight("a", a)
    return list(sparsity.compress(a))


@op(
    "cutlass_scaled_sparse_mm(Tensor! out, Tensor a, Tensor bt_nzs, Tensor bt_meta, "
    "Tensor a_scales, Tensor b_scales, Tensor? bias=None) -> ()",
    starts_in_cpp=True,
)
def cutlass_scaled_sparse_mm(
    out: Tensor,
    a: Tensor,
    bt_nzs: Tensor,
    bt_meta: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None = None,
) -> None:
    checks.dtype("a", a, checks.OPERANDS)
    checks.dtype("bt_nzs", bt_nzs, checks.kind_of(a), ", the same kind of value as a")
    n, k = compressed_size(bt_nzs, bt_meta)
    if a.dim() != 2 or a.shape[1] != k:
        raise checks.bad_shape("a", a, f"shape (M, {k})", bt_nzs=bt_nzs)
    m, _ = limits.matrix("a", a.shape)
    limits.result("a", m, "bt_nzs", n)
    if a.dtype == torch.int8:
        limits.int8_sum("a", k)
    vectors = (
        _scales("a_scales", a_scales, "token", [(m, 1), (m,)], a=a),
        _scales("b_scales", b_scales, "channel", [(1, n), (n,), (n, 1)], bt_nzs=bt_nzs),
        epilogue.bias_vector(bias, n),
    )
    checks.dtype("out", out, checks.FLOATS)
    if out.shape != (m, n):
        raise checks.bad_shape("out", out, f"shape {(m, n)}", a=a, bt_nzs=bt_nzs)
    given = {"a_scales": a_scales, "b_scales": b_scales, "bias": bias}
    outputs.check_writable({"out": out}, a=a, bt_nzs=bt_nzs, bt_meta=bt_meta, **given)

    backend = _backends.select("cutlass_scaled_sparse_mm", out.device)
    if out.numel():
        backend.sparse_mm(out, a, bt_nzs, bt_meta, *vectors)


def _scales(
    name: str, scales: Tensor, line: str, shapes: list[tuple[int, ...]], **operand: Tensor
) -> Tensor:
    checks.dtype(name, scales, checks.FLOATS)
    if scales.numel() != 1 and scales.shape not in shapes:
        wanted = f"one element, or shape {shapes[0]} for per-{line} scales"
        raise checks.bad_shape(name, scales, wanted, **operand)
    return epilogue.vector(epilogue.float32(scales))
