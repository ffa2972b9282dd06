"""Time qgemm beside torch, and beside vLLM, DeepGEMM, Humming and SGLang where installed."""

import argparse
import contextlib
import itertools
import json
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

import qgemm
from contest import Contest
from problems import DENSE_SUITES
from suites import (
    addmm,
    dense,
    epilogues,
    foreach,
    grouped,
    masked,
    mixed_input,
    mlp,
    moe,
    mx,
    reduce,
    sparse,
    training,
)

SHAPES = Path(__file__).with_name("suites.json")

# Each takes an "m" and the entries of one of the "layers" from the file of shapes.
ROUTED: dict[str, Callable[..., Contest]] = {
    "grouped": partial(grouped.contest, "fp8"),
    "grouped_block": partial(grouped.contest, "fp8_block"),
    "cutlass_moe_mm": partial(grouped.contest, "fp8", as_vllm=True),
    "moe": partial(moe.contest, "fp8"),
    "moe_block": partial(moe.contest, "fp8_block"),
    "moe_mxfp4": partial(mx.layer, False),
    "moe_mxfp4_prepacked": partial(mx.layer, True),
    "moe_w4a16": mixed_input.layer,
}
SUITES: dict[str, Callable[..., Contest]] = {
    **{name: partial(dense.contest, name) for name in DENSE_SUITES},
    **ROUTED,
    "mlp": mlp.contest,
    "masked": partial(masked.contest, "fp8"),
    "masked_block": partial(masked.contest, "fp8_block"),
    "residual": epilogues.residual,
    "fp8_result": epilogues.fp8_result,
    "foreach": foreach.contest,
    "sparse_fp8": partial(sparse.contest, "fp8", "dense"),
    "sparse_int8": partial(sparse.contest, "int8", "dense"),
    "cusparselt_fp8": partial(sparse.contest, "fp8", "cuSPARSELt"),
    "cusparselt_int8": partial(sparse.contest, "int8", "cuSPARSELt"),
    "mxfp4": partial(mx.gemm, None, "mxfp4"),
    "mxfp8": partial(mx.gemm, None, "mxfp8_e4m3"),
    "mxfp8_pair": partial(mx.gemm, "mxfp8_e4m3", "mxfp8_e4m3"),
    "mxfp4_prepacked": partial(mixed_input.beside_bf16, "mxfp4"),
    "mxfp8_prepacked": partial(mixed_input.beside_bf16, "mxfp8_e4m3"),
    "w4a16": partial(mixed_input.gemm, "int4", "16bit"),
    "w4a16_asym": partial(mixed_input.gemm, "uint4", "16bit"),
    "w4a8": partial(mixed_input.gemm, "int4", "fp8"),
    "nvfp4": partial(mixed_input.gemm, "nvfp4", "16bit"),
    "w8a16": partial(mixed_input.gemm, "int8", "16bit"),
    "beside_bf16": lambda m, format, n, k: mixed_input.beside_bf16(format, m, n, k),
    "addmm": addmm.contest,
    "reduce": reduce.bandwidth,
    "combine": reduce.combine,
    "quantize": partial(training.quantizer, False),
    "quantize_dual": partial(training.quantizer, True),
    "train_fp8": partial(training.linear, "fp8"),
    "train_block": partial(training.linear, "fp8_block"),
    "train_mxfp8": partial(training.linear, "mxfp8"),
    "train_grouped": partial(training.grouped, 1),
    "train_accumulated": partial(training.grouped, 4),
    "train_experts": training.expert_layer,
    "train_torchao": training.beside_torchao,
}


def measure(suite: str, shape: list[Any], args: argparse.Namespace) -> dict[str, Any]:
    contest = SUITES[suite](*shape, **({"skewed": args.skewed} if suite in ROUTED else {}))
    with qgemm.backend(args.backend) if args.backend else contextlib.nullcontext():
        row = contest.measure(args.apart)

    def cells(figure: str, style: str, unit: float = 1) -> str:
        return " | ".join(f"{name} {value / unit:{style}}" for name, value in row[figure].items())

    lines = [f"{suite} {contest.label}: floor {contest.floor:.1f} | {cells('microseconds', '.1f')}"]
    if contest.is_layer:
        lines.append(f"  error: {cells('error', '.4f')}")
        lines.append(f"  peak extra MB: {cells('peak_bytes', '.2f', 1e6)}")
    print(*lines, sep="\n", flush=True)
    return {"shape": shape, **row}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"{', '.join(SUITES)} (default: the dense ones)")
    parser.add_argument("--shapes", type=Path, default=SHAPES, help="a file like suites.json")
    parser.add_argument("--apart", action="store_true", help="keep calls from overlapping")
    parser.add_argument("--skewed", action="store_true", help="send half the tokens to one expert")
    backends = "cutlass", "hopper", "triton"
    parser.add_argument("--backend", choices=backends, help="force qgemm's backend")
    parser.add_argument("--keep-going", action="store_true", help="go on past a shape that fails")
    parser.add_argument("--json", type=Path, help="where to write the times, for plot.py")
    args = parser.parse_args()
    args.grids = json.loads(args.shapes.read_text())
    known = [name for name in args.grids if name in SUITES]
    args.suites = args.suites or [name for name in known if name in DENSE_SUITES] or known
    if unknown := [name for name in args.suites if name not in known]:
        parser.error(f"there is no suite {unknown[0]}. {args.shapes} has {', '.join(known)}.")
    return args


def main() -> None:
    args, failures = parse(), []
    results: dict[str, list[dict[str, Any]]] = {}
    for suite in args.suites:
        results[suite] = []
        for layer, m in itertools.product(args.grids[suite]["layers"], args.grids[suite]["m"]):
            try:
                results[suite].append(measure(suite, [m, *layer], args))
            except (Exception, SystemExit):
                if not args.keep_going:
                    raise
                traceback.print_exc()
                failures.append(f"{suite} {[m, *layer]}")
        if args.json:
            args.json.write_text(json.dumps({"device": torch.cuda.get_device_name(), **results}))
    for suite, rows in results.items():
        if ratios := [row["ratio"] for row in rows if row["ratio"]]:
            mean = geometric_mean(ratios)
            print(f"{suite}: {mean:.3f}x the fastest peer, and {min(ratios):.2f}x at worst")
    if failures:
        raise SystemExit(f"These failed, and are in no mean: {', '.join(failures)}")


if __name__ == "__main__":
    main()
