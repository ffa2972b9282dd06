"""Dense products, and the linear layer that quantizes its own input."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import qgemm
from contest import CONTEXT, Contest, Runs, installed
from problems import Product, floor_microseconds


def contest(suite: str, m: int, n: int, k: int) -> Contest:
    product = Product.draw("fp8" if suite == "linear" else suite, m, n, k)
    runs = linear_runs(product) if suite == "linear" else product_runs(suite, product)
    expected = product.a.dequantize() @ product.weight.dequantize().t()
    floor = floor_microseconds(m, n, k)
    return Contest(f"{m}x{n}x{k}", floor, runs, expected, len(product.copies), out=product.out)


def product_runs(kind: str, product: Product) -> Runs:
    out, blocks = product.out, kind == "block"

    def with_vllm(copy: int) -> Tensor:
        installed("vllm").cutlass_scaled_mm(out, *product.operands(copy), None)
        return out

    def with_torch(copy: int) -> Tensor:
        operands = product.operands(copy)
        return torch._scaled_mm(*operands, out_dtype=out.dtype, use_fast_accum=not blocks)

    def with_deep_gemm(copy: int) -> Tensor:
        weight = (product.copies[copy].t(), product.weight.scales)
        installed("deep_gemm").fp8_gemm_nt((product.a.data, aligned_scales), weight, out)
        return out

    runs: Runs = {"qgemm": product.run}
    if installed("vllm"):
        runs["vLLM"] = with_vllm
    if kind != "int8":
        runs["torch"] = with_torch
    if blocks and installed("deep_gemm"):
        aligned_scales = installed("deep_gemm").get_mn_major_tma_aligned_tensor(product.a_scales)
        runs["DeepGEMM"] = with_deep_gemm
    return runs


def linear_runs(product: Product) -> Runs:
    """A whole layer. torch has no fused quantizer, so both peers use vLLM's."""
    x, scales = product.x, product.weight.scales
    wide = [product.weight.dequantize(x.dtype).t() for _ in product.copies]

    def after_quantizing(run: Callable[[int], Tensor], copy: int) -> Tensor:
        quantize = installed("vllm").dynamic_per_token_scaled_fp8_quant
        quantize(product.a.data, x, product.a_scales, None)
        return run(copy)

    runs: Runs = {"qgemm": lambda copy: qgemm.linear(x, product.copies[copy].t(), scales)}
    for name, run in product_runs("fp8", product).items():
        if name != "qgemm" and installed("vllm"):
            runs[name] = functools.partial(after_quantizing, run)
    return runs | {CONTEXT: lambda copy: x @ wide[copy]}
