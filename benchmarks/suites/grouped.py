"""Grouped GEMMs: rows that are sorted by expert, each times its expert's weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import qgemm
from contest import CONTEXT, Contest, Runs, installed
from problems import gaussian, least_microseconds
from qgemm._cli import timing
from suites import experts, humming_peer

VLLM_SWAPS_UP_TO = 64  # rows; its kernel then reads each group's sizes as (N, m, K)
DEEP_GEMM_ROWS = 128  # each of its groups starts on a multiple of this


def contest(
    format: str, m: int, count: int, n: int, k: int, *, skewed: bool, as_vllm: bool = False
) -> Contest:
    """With `as_vllm`, qgemm's call is `cutlass_moe_mm`, and vLLM's the only peer."""
    x, weights = gaussian(m, k), experts.stack(format, count, n, k)
    a, scales = qgemm.quantize(x, format), weights.scales
    sizes = experts.choices(m, count, 1, skewed).flatten().bincount(minlength=count)
    ends, used = sizes.cumsum(0).int(), int(sizes.count_nonzero())
    copies = [weights.codes.clone() for _ in range(timing.copies_for(weights.codes[:used]))]

    def with_qgemm(copy: int) -> Tensor:
        return qgemm.grouped_mm(a.data, copies[copy].mT, a.scales, scales.mT, offsets=ends)

    def with_torch(copy: int) -> Tensor:
        operands = a.data, copies[copy].mT, a.scales.squeeze(1), scales.squeeze(2)
        return torch._scaled_grouped_mm(*operands, ends, out_dtype=x.dtype, use_fast_accum=True)

    runs: Runs = {"qgemm": with_qgemm}
    decoders: dict[str, Callable[[Tensor], Tensor]] = {}
    if format == "fp8":
        if installed("vllm"):
            runs["vLLM"] = _moe_mm(installed("vllm"), a, copies, scales, sizes)
        if as_vllm:
            runs["qgemm"] = _moe_mm(torch.ops.qgemm, a, copies, scales, sizes)
        else:
            runs["torch"] = with_torch
    elif installed("deep_gemm"):
        runs["DeepGEMM"], decoders["DeepGEMM"] = _deep_gemm(a, copies, scales, sizes)
    if not as_vllm:
        offsets = torch.cat((ends.new_zeros(1), ends))
        runs |= humming_peer.gemm_runs(a, weights.whole(), len(copies), offsets)
    if experts.torch_has_grouped_kernels() and not as_vllm:
        wide = [weights.wide.clone().mT for _ in copies]
        runs[CONTEXT] = lambda copy: torch._grouped_mm(x, wide[copy], ends)

    groups = zip(a.dequantize().split(sizes.tolist()), weights.each, strict=True)
    expected = torch.cat([rows @ weight.dequantize().t() for rows, weight in groups])
    floor = least_microseconds(2 * m * n * k, m * k + used * n * k + 2 * m * n)
    label = f"{m} rows, {count}x{n}x{k}"
    return Contest(label, floor, runs, expected, len(copies), decoders=decoders)


def _moe_mm(
    ops: Any, a: qgemm.QuantizedTensor, copies: list[Tensor], scales: Tensor, sizes: Tensor
) -> Callable[[int], Tensor]:
    m, (count, n, k) = len(a.data), copies[0].shape
    swapped = m <= VLLM_SWAPS_UP_TO
    shapes = sizes.new_tensor([n, n, k], dtype=torch.int32).repeat(count, 1)
    shapes[:, 1 if swapped else 0] = sizes
    strides = [sizes.new_full((count,), stride) for stride in (k, k, n)]
    groups = sizes.cumsum(0) - sizes, shapes, *strides
    out = a.scales.new_full((m, n), torch.nan, dtype=torch.bfloat16)

    def run(copy: int) -> Tensor:
        operands = a.data, copies[copy], a.scales, scales
        ops.cutlass_moe_mm(out, *operands, *groups, True, True)
        return out

    return run


def _deep_gemm(
    a: qgemm.QuantizedTensor, copies: list[Tensor], scales: Tensor, sizes: Tensor
) -> tuple[Callable[[int], Tensor], Callable[[Tensor], Tensor]]:
    """Its GEMM on padded groups, and what takes the padding out of the result."""
    labels = []
    for expert, size in enumerate(sizes.tolist()):
        labels += [expert] * size + [-1] * (-size % DEEP_GEMM_ROWS)
    expert_of = sizes.new_tensor(labels, dtype=torch.int32)
    is_real = expert_of >= 0

    def padded(rows: Tensor, fill: int) -> Tensor:
        result = rows.new_full((len(labels), rows.shape[1]), fill)
        result[is_real] = rows
        return result

    deep_gemm = installed("deep_gemm")
    codes = padded(a.data.view(torch.uint8), 0).view(a.data.dtype)
    left = codes, deep_gemm.get_mn_major_tma_aligned_tensor(padded(a.scales, 1))
    out = scales.new_full((len(labels), copies[0].shape[1]), torch.nan, dtype=torch.bfloat16)

    def run(copy: int) -> Tensor:
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(left, (copies[copy], scales), out, expert_of)
        return out

    return run, lambda result: result[is_real]
