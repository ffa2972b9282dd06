"""The private ops under `qgemm.grouped_mm`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._backends.protocol import BLOCK, ceil_div
from qgemm._ops import checks, limits, outputs, stacks
from qgemm._ops.library import op

_INPUTS = "Tensor a, Tensor b, Tensor? a_scales, Tensor? b_scales, Tensor offsets, Tensor? bias"


class Groups(NamedTuple):
    """A grouped product's inputs, in the order that backends take them."""

    a: Tensor
    b: Tensor
    a_scales: Tensor | None
    b_scales: Tensor | None
    offsets: Tensor
    bias: Tensor | None


def _empty_result(out_dtype: torch.dtype, a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty((*a.shape[:1], *b.shape[-1:]), dtype=out_dtype)


@op(f"_grouped_mm(ScalarType out_dtype, {_INPUTS}) -> Tensor", fake=_empty_result)
def grouped_mm(out_dtype: torch.dtype, *inputs: Any) -> Tensor:
    checks.one_of("out_dtype", out_dtype, checks.FLOATS)
    groups = _canonical(*inputs)
    out = _empty_result(out_dtype, *inputs)
    _run(out, groups)
    return out


@op(f"_grouped_mm_out(Tensor! out, {_INPUTS}) -> ()")
def grouped_mm_out(out: Tensor, *inputs: Any) -> None:
    groups = _canonical(*inputs)
    checks.dtype("out", out, checks.FLOATS)
    shape = (groups.a.shape[0], groups.b.shape[2])
    if out.shape != shape:
        raise checks.bad_shape("out", out, f"shape {shape}", a=groups.a, b=groups.b)
    outputs.check_writable({"out": out}, **Groups(*inputs)._asdict())
    _run(out, groups)


def _run(out: Tensor, groups: Groups) -> None:
    backend = _backends.select("grouped_mm", out.device)
    if not groups.offsets.numel():
        out.zero_()
    elif out.numel():
        backend.grouped_mm(out, *groups)


def _canonical(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor | None,
    b_scales: Tensor | None,
    offsets: Tensor,
    bias: Tensor | None,
) -> Groups:
    checks.dtype("a", a, checks.OPERANDS)
    checks.dtype("b", b, checks.kind_of(a), ", to match a")
    if a.dim() != 2:
        raise checks.bad_shape("a", a, "rank 2: (M, K)")
    m, k = limits.matrix("a", a.shape)
    count, rows, n = stacks.sizes("b", b, "(E, K, N)")
    if rows != k:
        raise checks.bad_shape("b", b, f"shape (E, {k}, N)", a=a)
    limits.result("a", m, "b", n)
    if a.dtype == torch.int8:
        limits.int8_sum("a", k)
    checks.dtype("offsets", offsets, stacks.INDICES)
    if offsets.shape != (count,):
        raise checks.bad_shape("offsets", offsets, f"shape ({count},): each group's end", b=b)
    a_scales = stacks.scales("a_scales", a_scales, "a", a.dtype)
    b_scales = stacks.scales("b_scales", b_scales, "b", b.dtype)
    if a_scales is not None and b_scales is not None:
        a_scales, b_scales = _canonical_scales(a, b, a_scales, b_scales)
    return Groups(a, b, a_scales, b_scales, offsets, stacks.bias("bias", bias, count, n))


def _canonical_scales(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Where a pair of shapes fits both vector and block scales, the two mean the same."""
    m, (count, k, n) = a.shape[0], b.shape
    a_vector = stacks.row_scales(a_scales, m)
    b_vector = stacks.channel_scales(b_scales, count, n)
    if a_vector is not None and b_vector is not None:
        return a_vector, b_vector

    a_shape, b_shape = (m, ceil_div(k, BLOCK)), (count, ceil_div(k, BLOCK), ceil_div(n, BLOCK))
    a_blocks, b_blocks = a_scales.shape == a_shape, b_scales.shape == b_shape
    if a_blocks and b_blocks:
        checks.dtype("a", a, checks.FP8, " when a_scales and b_scales are block scales")
        return a_scales, b_scales

    if a_vector is None and not a_blocks:
        wanted = f"one element, shape ({m}, 1) for per-token scales, or shape {a_shape}"
        raise checks.bad_shape("a_scales", a_scales, f"{wanted} for FP8 block scales", a=a)
    if b_vector is None and not b_blocks:
        wanted = (
            f"shape ({count},), shape ({count}, {n}) for per-channel scales, or shape {b_shape}"
        )
        raise checks.bad_shape("b_scales", b_scales, f"{wanted} for FP8 block scales", b=b)
    raise checks.half_block_scaled(("a_scales", a_scales, a_shape), ("b_scales", b_scales, b_shape))
