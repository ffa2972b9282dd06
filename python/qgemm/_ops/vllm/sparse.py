"""vLLM's ops for weights with 2:4 sparsity."""

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks, limits, sparsity
from qgemm._core.epilogue import Epilogue
from qgemm._core.groups import DENSE
from qgemm._core.operand import Operand
from qgemm._core.problems import Gemm
from qgemm._ops import arguments, outputs
from qgemm._ops.library import op


def _empty_parts(a: Tensor) -> list[Tensor]:
    sparsity.check_weight("a", a)
    n, k = a.shape
    return [a.new_empty(n, k // 2), a.new_empty(sparsity.meta_shape(n, k), dtype=torch.uint8)]


@op("cutlass_sparse_compress(Tensor a) -> Tensor[]", fake=_empty_parts)
def cutlass_sparse_compress(a: Tensor) -> list[Tensor]:
    sparsity.check_weight("a", a)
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
    n, k = sparsity.compressed_size(bt_nzs, bt_meta)
    if a.dim() != 2 or a.shape[1] != k:
        raise checks.bad_shape("a", a, f"shape (M, {k})", bt_nzs=bt_nzs)
    m, _ = limits.matrix("a", a.shape)
    limits.result("a", m, "bt_nzs", n)
    if a.dtype == torch.int8:
        limits.int8_sum("a", k)
    tokens = _scales("a_scales", a_scales, "token", [(m, 1), (m,)], a=a)
    channels = _scales("b_scales", b_scales, "channel", [(1, n), (n,), (n, 1)], bt_nzs=bt_nzs)
    epilogue = Epilogue(arguments.bias_vector(bias, n))
    checks.dtype("out", out, checks.FLOATS)
    if out.shape != (m, n):
        raise checks.bad_shape("out", out, f"shape {(m, n)}", a=a, bt_nzs=bt_nzs)
    given = {"a_scales": a_scales, "b_scales": b_scales, "bias": bias}
    outputs.check_writable({"out": out}, a=a, bt_nzs=bt_nzs, bt_meta=bt_meta, **given)
    sparsity.check_positions("bt_meta", bt_meta, n, k)

    dispatcher = _backends.select("cutlass_scaled_sparse_mm", out.device)
    if out.numel():
        # Here 16-bit operands have scales too, which their formats must say.
        left = Operand(arguments.BY_ROW[a.dtype].with_whole_rows(), a, tokens, k)
        format = arguments.BY_ROW[bt_nzs.dtype].with_whole_rows().with_sparsity()
        right = Operand(format, bt_nzs, channels, k, meta=bt_meta)
        dispatcher.run(Gemm(out, left, right, epilogue, DENSE, True))


def _scales(
    name: str, scales: Tensor, unit: str, shapes: list[tuple[int, ...]], **operand: Tensor
) -> Tensor:
    checks.dtype(name, scales, checks.FLOATS)
    if scales.numel() != 1 and scales.shape not in shapes:
        wanted = f"one element, or shape {shapes[0]} for per-{unit} scales"
        raise checks.bad_shape(name, scales, wanted, **operand)
    return arguments.vector(arguments.float32(scales))
