"""Time qgemm beside torch, and beside vLLM and DeepGEMM where they are installed."""

import argparse
import functools
import importlib
import importlib.util
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor

import qgemm
from problems import Product, floor_microseconds
from qgemm import _timing

Runs = dict[str, Callable[[int], Tensor]]

SUITES = Path(__file__).with_name("suites.json")
TOLERANCE = 0.02  # between contenders, relative to the result's norm
CONTEXT = "torch bf16"  # shown, but no peer: it does other arithmetic


@functools.cache
def installed(package: str) -> Any:
    if not importlib.util.find_spec(package):
        return None
    if package == "vllm":
        importlib.import_module("vllm._custom_ops")
        return torch.ops._C
    module = importlib.import_module(package)
    module.set_pdl(True)
    return module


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


def agreeing(runs: Runs, product: Product) -> Runs:
    """The contenders that take this shape. One that gives a wrong result ends the benchmark."""
    expected, kept = product.a.dequantize() @ product.weight.dequantize().t(), {}
    for name, run in runs.items():
        product.out.fill_(torch.nan)
        try:
            error = (run(0) - expected).norm() / expected.norm()
        except RuntimeError:
            if name == "qgemm":
                raise
            continue
        if name != CONTEXT and not error < TOLERANCE:
            raise SystemExit(f"{name} is wrong, by {error:.1e} of the result's norm.")
        kept[name] = run
    return kept


def measure(suite: str, m: int, n: int, k: int, apart: bool) -> dict[str, Any]:
    product = Product.draw("fp8" if suite == "linear" else suite, m, n, k)
    runs = linear_runs(product) if suite == "linear" else product_runs(suite, product)
    times = _timing.time_runs(
        agreeing(runs, product), "cuda", copies=len(product.copies), apart=apart
    )
    peers = [time for name, time in times.items() if name not in ("qgemm", CONTEXT)]
    ratio = min(peers) / times["qgemm"] if peers else None
    cells = " | ".join(f"{name} {time:.1f}" for name, time in times.items())
    print(f"{suite} {m}x{n}x{k}: floor {floor_microseconds(m, n, k):.1f} | {cells}", flush=True)
    return {"shape": [m, n, k], "microseconds": times, "ratio": ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help="fp8, fp8_tensor, int8, block or linear")
    parser.add_argument("--shapes", type=Path, default=SUITES, help="a file like suites.json")
    parser.add_argument("--apart", action="store_true", help="keep calls from overlapping")
    parser.add_argument("--json", type=Path, help="where to write the times, for plot.py")
    args = parser.parse_args()

    grids, results = json.loads(args.shapes.read_text()), {}
    for suite in args.suites or grids:
        points = itertools.product(grids[suite]["layers"], grids[suite]["m"])
        results[suite] = [measure(suite, m, n, k, args.apart) for (n, k), m in points]
    for suite, rows in results.items():
        if ratios := [row["ratio"] for row in rows if row["ratio"]]:
            mean = geometric_mean(ratios)
            print(f"{suite}: {mean:.3f}x the fastest peer, and {min(ratios):.2f}x at worst")
    if args.json:
        args.json.write_text(json.dumps({"device": torch.cuda.get_device_name(), **results}))


if __name__ == "__main__":
    main()
