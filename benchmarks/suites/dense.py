"""Dense GEMMs, and the linear layer that quantizes its own input."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import qgemm
from contest import CONTEXT, Contest, Runs, installed
from problems import Gemm, floor_microseconds
from suites import humming_peer


def contest(suite: str, m: int, n: int, k: int) -> Contest:
    gemm = Gemm.draw("fp8" if suite == "linear" else suite, m, n, k)
    runs = linear_runs(gemm) if suite == "linear" else gemm_runs(suite, gemm)
    expected = gemm.a.dequantize() @ gemm.weight.dequantize().t()
    floor = floor_microseconds(m, n, k)
    return Contest(f"{m}x{n}x{k}", floor, runs, expected, len(gemm.copies), out=gemm.out)


def gemm_runs(kind: str, gemm: Gemm) -> Runs:
    out, blocks = gemm.out, kind == "block"
    a, weight = (side if blocks else _by_row(side) for side in (gemm.a, gemm.weight))

    def with_vllm(copy: int) -> Tensor:
        installed("vllm").cutlass_scaled_mm(out, *gemm.operands(copy), None)
        return out

    def with_torch(copy: int) -> Tensor:
        operands = gemm.operands(copy)
        return torch._scaled_mm(*operands, out_dtype=out.dtype, use_fast_accum=not blocks)

    def with_deep_gemm(copy: int) -> Tensor:
        right = gemm.copies[copy].t(), weight.scales
        installed("deep_gemm").fp8_gemm_nt((a.data, aligned_scales), right, out)
        return out

    def with_sglang(copy: int) -> Tensor:
        op = getattr(torch.ops.sgl_kernel, f"{a.format}_scaled_mm")
        return op(a.data, gemm.copies[copy], a.scales, weight.scales, out.dtype, None)

    runs: Runs = {"qgemm": gemm.run}
    if installed("vllm"):
        runs["vLLM"] = with_vllm
    if kind != "int8":
        runs["torch"] = with_torch
    if blocks and installed("deep_gemm"):
        aligned_scales = installed("deep_gemm").get_mn_major_tma_aligned_tensor(gemm.a_scales)
        runs["DeepGEMM"] = with_deep_gemm
    if not blocks and installed("sgl_kernel"):
        runs["SGLang"] = with_sglang
    return runs | humming_peer.gemm_runs(a, weight, len(gemm.copies))


def _by_row(side: qgemm.QuantizedTensor) -> qgemm.QuantizedTensor:
    """SGLang and Humming are given a tensor's one scale for each of its rows."""
    parts: Any = {"scales": side.scales.expand(len(side.data), 1).contiguous(), "axis": -1}
    return dataclasses.replace(side, **parts)


def linear_runs(gemm: Gemm) -> Runs:
    """A whole layer. Humming has a quantizer of its own, and the other peers use vLLM's."""
    x, scales = gemm.x, gemm.weight.scales
    wide = [gemm.weight.dequantize(x.dtype).t() for _ in gemm.copies]

    def after_quantizing(run: Callable[[int], Tensor], copy: int) -> Tensor:
        quantize = installed("vllm").dynamic_per_token_scaled_fp8_quant
        quantize(gemm.a.data, x, gemm.a_scales, None)
        return run(copy)

    runs: Runs = {"qgemm": lambda copy: qgemm.linear(x, gemm.copies[copy].t(), scales)}
    for name, run in gemm_runs("fp8", gemm).items():
        if name != "qgemm" and installed("vllm"):
            runs[name] = functools.partial(after_quantizing, run)
    runs |= humming_peer.linear_runs(x, gemm.weight, "fp8", len(gemm.copies))
    return runs | {CONTEXT: lambda copy: x @ wide[copy]}
