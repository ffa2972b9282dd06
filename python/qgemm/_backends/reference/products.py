"""Scaled products, as float32 matrix products of the codes."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from qgemm import _trace
from qgemm._backends.encodings import MX_BLOCK, Operand
from qgemm._backends.protocol import BLOCK
from qgemm._backends.reference.codes import e2m1_values, hifloat8_values, mx_values
from qgemm._backends.reference.strips import strips

# This many INT8 products sum to at most 2^24, so float32 holds every partial sum exactly.
_EXACT_INT8_TERMS = 1024

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def scaled_mm(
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
) -> None:
    """Sums are float32 or exact throughout, so `fast_accum` changes nothing."""
    _trace.kernel("torch.mm on the codes, then the epilogue")
    m, n = out.shape
    product = _int8_mm if a.dtype == torch.int8 else _mm
    for rows, columns, a_strip, b_strip in _pieces(a, b):
        total = product(a_strip, b_strip)
        if azp_adj is not None:
            zero_points = 1 if azp is None else azp.expand(m)[rows, None]
            total -= zero_points * azp_adj[columns]
        values = total.float().mul_(b_scales.expand(n)[columns])
        values *= a_scales.expand(m)[rows, None]
        out[rows, columns] = _finish(values, bias, columns, activation)


def block_scaled_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    activation: str | None,
) -> None:
    _trace.kernel("torch.mm on each 128 of K, then the epilogue")
    column_scales = b_scales.repeat_interleave(BLOCK, dim=1)
    for rows, columns, a_strip, b_strip in _pieces(a, b):
        total = a_strip.new_zeros(a_strip.shape[0], b_strip.shape[1])
        for block in range(a_scales.shape[1]):
            inner = slice(block * BLOCK, (block + 1) * BLOCK)
            scales = a_scales[rows, block, None] * column_scales[block, columns]
            total.addcmul_(_mm(a_strip[:, inner], b_strip[inner]), scales)
        out[rows, columns] = _finish(total, bias, columns, activation)


def matmul(
    out: Tensor, a: Operand, b: Operand, k: int, bias: Tensor | None, accumulate: bool
) -> None:
    _trace.kernel("torch.mm on the decoded values, then the epilogue")
    m, n = out.shape
    product = _int8_mm if a.element == b.element == "int8" else _mm
    for columns in strips(n, k):
        b_strip, b_scales = _decoded(b, columns, k)
        for rows in strips(m, max(b_strip.shape)):
            a_strip, a_scales = _decoded(a, rows, k)
            values = product(a_strip, b_strip.t()).float().mul_(b_scales.t()).mul_(a_scales)
            values = _finish(values, bias, columns, None)
            out[rows, columns] = values.add_(out[rows, columns]) if accumulate else values


def _decoded(side: Operand, lines: slice, k: int) -> tuple[Tensor, Tensor]:
    """Some lines in float32, and a column of the scales that are left for the epilogue."""
    data = side.data[lines]
    if side.element == "e2m1":
        values = e2m1_values(data, k)
    else:
        values = hifloat8_values(data) if side.element == "hifloat8" else _widen(data)
    if side.scales is None:
        return values, values.new_ones(1, 1)
    scales = side.scales[torch.arange(lines.start, lines.stop, device=data.device) // side.sharing]
    if side.scaling == "line":
        return values, scales
    scales, block = (mx_values(scales), MX_BLOCK) if side.scaling == "mx" else (scales, BLOCK)
    return values * scales.repeat_interleave(block, 1)[:, :k], values.new_ones(1, 1)


def _pieces(a: Tensor, b: Tensor) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Each piece of the output: its rows and columns, and their codes in float32."""
    (m, k), n = a.shape, b.shape[1]
    for columns in strips(n, k):
        b_strip = _widen(b[:, columns].t()).t()
        for rows in strips(m, max(b_strip.shape)):
            yield rows, columns, _widen(a[rows]), b_strip


def _widen(codes: Tensor) -> Tensor:
    if codes.dtype == torch.int8 or codes.itemsize > 1 or not codes.is_cpu:
        return codes.float()
    # On a CPU, looking FP8 codes up is several times faster than torch's cast.
    values = torch.arange(256, dtype=torch.uint8, device="cpu").view(codes.dtype).float()
    return values.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)


def _mm(a: Tensor, b: Tensor) -> Tensor:
    # Autocast leaves a call with `out` alone; it would round this one to 16 bits.
    return torch.mm(a, b, out=a.new_empty(a.shape[0], b.shape[1]))


def _int8_mm(a: Tensor, b: Tensor) -> Tensor:
    total = a.new_zeros(a.shape[0], b.shape[1], dtype=torch.int32)
    for start in range(0, a.shape[1], _EXACT_INT8_TERMS):
        inner = slice(start, start + _EXACT_INT8_TERMS)
        total += _mm(a[:, inner], b[inner]).int()
    return total


def _finish(values: Tensor, bias: Tensor | None, columns: slice, activation: str | None) -> Tensor:
    if bias is not None:
        values += bias[columns]
    return values if activation is None else ACTIVATIONS[activation](values)
