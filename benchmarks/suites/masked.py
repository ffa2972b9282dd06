"""Masked groups, as expert-parallel decode delivers them: each expert's rows in its own buffer."""

import torch
from torch import Tensor

import qgemm
from contest import Contest, Runs, installed
from problems import gaussian, least_microseconds
from qgemm._cli import timing
from suites import experts

ROOM = 1024  # rows in each expert's buffer: 128 tokens from each of 8 ranks


def contest(format: str, rows: int, count: int, n: int, k: int, room: int = ROOM) -> Contest:
    """An expert has so many `rows` on average, and every contender is told so."""
    a, weights = (
        qgemm.quantize(gaussian(count, room, k), format),
        experts.stack(format, count, n, k),
    )
    chosen = experts.choices(rows * count, count, 1, skewed=False)
    counts = chosen.flatten().bincount(minlength=count).clamp(max=room).int()
    m, used = int(counts.sum()), int(counts.count_nonzero())
    copies = [weights.codes.clone() for _ in range(timing.copies_for(weights.codes[:used]))]
    a_scales = a.scales.mT.contiguous().mT  # as DeepEP delivers them, and DeepGEMM needs them
    out = weights.wide.new_empty(count, room, n)

    def with_qgemm(copy: int) -> Tensor:
        operands = a.data, copies[copy].mT, a_scales, weights.scales.mT
        return qgemm.grouped_mm(*operands, counts=counts, out=out, expected_rows=rows)

    def with_deep_gemm(copy: int) -> Tensor:
        operands = (a.data, a_scales), (copies[copy], weights.scales)
        installed("deep_gemm").m_grouped_fp8_gemm_nt_masked(*operands, out, counts, rows)
        return out

    runs: Runs = {"qgemm": with_qgemm}
    if format == "fp8_block" and installed("deep_gemm"):
        runs["DeepGEMM"] = with_deep_gemm
    is_real = torch.arange(room, device=counts.device) < counts[:, None]
    groups = zip(a.dequantize()[is_real].split(counts.tolist()), weights.each, strict=True)
    return Contest(
        f"{rows} rows an expert, {count}x{n}x{k}",
        least_microseconds(2 * m * n * k, m * k + used * n * k + 2 * m * n),
        runs,
        torch.cat([tokens @ weight.dequantize().t() for tokens, weight in groups]),
        len(copies),
        out=out,
        decoders=dict.fromkeys(runs, lambda result: result[is_real]),
    )
