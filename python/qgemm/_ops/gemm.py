"""GEMMs of `Operand`s, for gradients and for `qgemm.training`, which checks their arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks, limits
from qgemm._core.epilogue import Epilogue
from qgemm._core.formats import PLAIN, format_named
from qgemm._core.groups import DENSE, GROUP_SPLIT, GroupLayout
from qgemm._core.operand import Operand
from qgemm._core.problems import Gemm
from qgemm._ops import outputs
from qgemm._ops.library import op

_FIELDS = "Tensor {0}, Tensor? {0}_scales, str? {0}_format, int[]? {0}_block"
_INPUTS = f"{_FIELDS.format('a')}, {_FIELDS.format('b')}, SymInt k, Tensor? offsets"


def gemm(
    a: Operand,
    b: Operand,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    offsets: Tensor | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """[M, N] from the M rows of `a` and the N of `b`, or with `offsets`, each group's N."""
    return _GEMM(dtype, bias, fast_accum, *_fields(a), *_fields(b), a.k, offsets)


def wgrad(
    a: Operand, b: Operand, tokens: int, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """[G, M, N], summed over each group's `tokens`. Without `offsets` there is one group."""
    return _WGRAD(dtype, *_fields(a), *_fields(b), tokens, offsets)


def wgrad_add(out: Tensor, a: Operand, b: Operand, tokens: int, offsets: Tensor | None) -> None:
    _WGRAD_ADD(out, *_fields(a), *_fields(b), tokens, offsets)


def sum_each_group(rows: Tensor, offsets: Tensor) -> Tensor:
    """float32 [E, N] from [M, N], as a GEMM by ones: 16 columns, for the widest loads."""
    a, b = Operand.plain(rows.t()), Operand.plain(rows.new_ones(rows.shape[0], 16).t())
    return wgrad(a, b, rows.shape[0], offsets, torch.float32)[..., 0]


def check_by_weight(left: str, rows: Sequence[int], right: str, weights: Sequence[int]) -> None:
    """The limits of `rows` [..., K] by `weights` [N, K] or [G, N, K]."""
    m, _ = limits.matrix(left, rows)
    limits.stack(right, weights)
    limits.result(left, m, right, weights[-2])


def check_over_tokens(tokens: int, groups: int, m: int, n: int) -> None:
    """The limits of each group's `A.T @ B`, for A [tokens, m] and B [tokens, n]."""
    limits.matrix("A", (tokens, m))
    limits.matrix("B", (tokens, n))
    limits.stack("The result of A and B", (groups, m, n))


def _fields(operand: Operand) -> tuple[Any, ...]:
    format, data, scales = operand.format, operand.data, operand.scales
    name = None if scales is None else format.name
    return data, scales, name, format.block


def _operands(*inputs: Any) -> tuple[Operand, Operand, Tensor | None]:
    def operand(data: Tensor, scales: Tensor | None, name: str | None, block: Any) -> Operand:
        format = PLAIN[data.dtype] if name is None else format_named(name, None).with_block(block)
        return Operand(format, data, scales, inputs[8])

    return operand(*inputs[:4]), operand(*inputs[4:8]), inputs[9]


def _empty_rows(out_dtype: torch.dtype, bias: Any, fast_accum: bool, *inputs: Any) -> Tensor:
    return inputs[0].new_empty((inputs[0].shape[0], inputs[4].shape[-2]), dtype=out_dtype)


@op(
    f"_gemm(ScalarType out_dtype, Tensor? bias, bool fast_accum, {_INPUTS}) -> Tensor",
    fake=_empty_rows,
)
def _gemm(out_dtype: torch.dtype, bias: Tensor | None, fast_accum: bool, *inputs: Any) -> Tensor:
    a, b, offsets = _operands(*inputs)
    check_by_weight("A", (a.data.shape[0], a.k), "B", (*b.data.shape[:-1], a.k))
    dispatcher = _backends.select("matmul" if offsets is None else "grouped_mm", a.data.device)
    out = _empty_rows(out_dtype, bias, fast_accum, *inputs)
    if out.numel():
        groups = DENSE if offsets is None else GroupLayout("offsets", offsets, blame=GROUP_SPLIT)
        dispatcher.run(Gemm(out, a, b, Epilogue(bias), groups, fast_accum))
    return out


def _wgrad_shape(*inputs: Any) -> tuple[int, int, int]:
    return 1 if inputs[9] is None else inputs[9].shape[0], inputs[0].shape[0], inputs[4].shape[0]


def _empty_wgrad(out_dtype: torch.dtype, *inputs: Any) -> Tensor:
    return inputs[0].new_empty(_wgrad_shape(*inputs), dtype=out_dtype)


@op(f"_wgrad(ScalarType out_dtype, {_INPUTS}) -> Tensor", fake=_empty_wgrad)
def _wgrad(out_dtype: torch.dtype, *inputs: Any) -> Tensor:
    check_over_tokens(inputs[8], *_wgrad_shape(*inputs))
    out = _empty_wgrad(out_dtype, *inputs)
    _run_along_k(out, None, *_operands(*inputs))
    return out


@op(f"_wgrad_add(Tensor! out, {_INPUTS}) -> ()")
def _wgrad_add(out: Tensor, *inputs: Any) -> None:
    check_over_tokens(inputs[8], *_wgrad_shape(*inputs))
    checks.dtype("out", out, checks.FLOATS)
    outputs.check_writable({"out": out}, A=inputs[0], B=inputs[4], group_split=inputs[9])
    _run_along_k(out, out, *_operands(*inputs))


_GEMM = torch.ops.qgemm._gemm.default
_WGRAD = torch.ops.qgemm._wgrad.default
_WGRAD_ADD = torch.ops.qgemm._wgrad_add.default


def _run_along_k(
    out: Tensor, residual: Tensor | None, a: Operand, b: Operand, offsets: Tensor | None
) -> None:
    dispatcher = _backends.select("wgrad", out.device)
    if a.k and out.numel():
        groups = GroupLayout("along_k", offsets, blame=GROUP_SPLIT)
        dispatcher.run(Gemm(out, a, b, Epilogue(residual=residual), groups))
    elif residual is None:
        out.zero_()
