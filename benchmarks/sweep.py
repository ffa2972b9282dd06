"""Time the planner's most promising plans on a Hopper card, for `fit.py` to calibrate it with."""

import argparse
import copy
import dataclasses
import functools
import itertools
import json
import random
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import qgemm
import qgemm._plan as _plan
from problems import Gemm, gaussian, least_microseconds
from qgemm._backends import tuning
from qgemm._cli import timing
from qgemm._core.formats import FORMATS

KINDS = ("fp8", "int8", "block")
SPARSE_KINDS = ("sparse_fp8", "sparse_int8")
# The format, the group and the activations of a prepacked weight.
MIXED_KINDS = {
    "w4a16": ("int4", 128, "16bit"),
    "nvfp4": ("nvfp4", 16, "16bit"),
    "w4a8": ("int4", 128, "fp8"),
    "w4a16_asym_32": ("uint4", 32, "16bit"),
    "mxfp4": ("mxfp4", 32, "16bit"),
    "mxfp4_a8": ("mxfp4", 32, "fp8"),
    "w8a16": ("int8", 128, "16bit"),
    "mxfp8": ("mxfp8_e4m3", 32, "16bit"),
}
GRAPH_MICROSECONDS = 200
HOT_MICROSECONDS = 20
TOKENS = (1, 12, 16, 30, 64, 90, 128, 160, 256, 330, 512, 700, 1024, 2000, 4096)
# N and K, from Llama 3, DeepSeek-V3 and shards of them.
LAYERS = (
    *((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (1280, 8192), (8192, 1024)),
    *((2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048), (3072, 3072)),
)
GROUP_ROWS = (0.1, 1, 8, 30, 64, 130, 250, 500, 1000)  # on average
# N, K and the groups, from Qwen3-30B, Mixtral and a shard of DeepSeek-V3.
EXPERTS = ((1536, 2048, 128), (2048, 768, 128), (4096, 7168, 8), (512, 7168, 64), (7168, 256, 64))


# H, I and the experts of whole layers, which are the only use of mixed-input grouped kernels.
MIXED_LAYERS = ((2048, 768, 128), (4096, 7168, 8), (7168, 256, 64), (2880, 2880, 32))
TOPK = 4


def default_shapes(kinds: tuple[str, ...], grouped: bool) -> list[tuple[Any, ...]]:
    """Each kind gets every other point of the grid, or fewer if there are many kinds."""
    points: list[tuple[int, ...]] = [(m, *layer) for layer in LAYERS for m in TOKENS]
    if grouped:
        stacks = MIXED_LAYERS if kinds[0] in MIXED_KINDS else EXPERTS
        points = [(round(rows * each[2]), *each) for each in stacks for rows in GROUP_ROWS]
    return [
        (kind, *point)
        for turn, kind in enumerate(kinds)
        for point in points[turn % 2 :: max(2, len(kinds) // 2)]
    ]


def planner_problems(kind: str, m: int, n: int, k: int, groups: int = 0) -> list[_plan.Problem]:
    """One for each GEMM of the timed call."""
    operands = _plan.Operands.int8 if kind.endswith("int8") else _plan.Operands.e4m3
    options: Any = {"promoted": kind == "block", "sparse": kind in SPARSE_KINDS}
    options |= {"aligned_output": n % 8 == 0, "groups": groups, "expected_rows": m}
    sizes = [(n, k)]
    if kind in MIXED_KINDS:
        format, group, activations = MIXED_KINDS[kind]
        element, fp8_tokens = FORMATS[format].element.name, activations == "fp8"
        options["decoder"] = _plan.decoder_for(element, fp8_tokens, group)
        operands = _plan.Operands.e4m3 if fp8_tokens else _plan.Operands.bf16
        sizes = [(2 * k, n), (n, k)] if groups else sizes
    return [_plan.Problem(m, *each, operands, **options) for each in sizes]


def candidates(problems: list[_plan.Problem], device: _plan.Device) -> dict[str, list[_plan.Plan]]:
    """By name, the plans that one pin gives the problems."""
    found = [{plan.name: plan for plan in _plan.candidates(each, device)} for each in problems]
    return {name: [each[name] for each in found] for name in found[0] if name in found[-1]}


class Grouped:
    """Rows dealt at random. Each of the `copies` deals them anew, and so reads other weights."""

    def __init__(self, kind: str, m: int, n: int, k: int, groups: int) -> None:
        self.one = one = Gemm.draw(kind, m, n, k)
        self.weights = one.weight.data.expand(groups, n, k).contiguous().mT
        self.scales = one.b_scales.expand(groups, -1, -1).contiguous()
        self.a_scales = one.a_scales.contiguous()
        draws = range(timing.copies_for(self.weights[:m]))
        owners = [torch.randint(groups, (m,), device=one.out.device) for _ in draws]
        self.copies = [each.bincount(minlength=groups).cumsum(0) for each in owners]

    def run(self, copy: int) -> None:
        operands = self.one.a.data, self.weights, self.a_scales, self.scales
        qgemm.grouped_mm(*operands, offsets=self.copies[copy], out=self.one.out)


class Sparse:
    """A GEMM whose weights are pruned to 2:4."""

    def __init__(self, kind: str, m: int, n: int, k: int) -> None:
        self.one = one = Gemm.draw(kind.removeprefix("sparse_"), m, n, k)
        kept, meta = qgemm.sparse.compress(qgemm.sparse.prune(one.weight.data))
        self.copies = [(kept.clone(), meta.clone()) for _ in range(timing.copies_for(kept))]

    def run(self, copy: int) -> None:
        operands = self.one.a.data, *self.copies[copy], self.one.a_scales, self.one.b_scales
        torch.ops.qgemm.cutlass_scaled_sparse_mm(self.one.out, *operands)


@functools.lru_cache(maxsize=2)
def prepacked(kind: str, *shape: int) -> Any:
    format, group, activations = MIXED_KINDS[kind]
    block = (1, group) if FORMATS[format].groups else None
    one = qgemm.quantize(gaussian(*shape[-2:]) * shape[-1] ** -0.5, format, block=block)
    names = [name for name in ("data", "scales", "zero_points") if getattr(one, name) is not None]
    parts = {name: getattr(one, name).expand(*shape[:-2], -1, -1) for name in names}
    return qgemm.prepack(
        dataclasses.replace(one, **parts, shape=torch.Size(shape)), activations=activations
    )


class Mixed:
    """`linear`. Beside many tokens, it no longer matters whether the weights are in L2."""

    def __init__(self, kind: str, m: int, n: int, k: int) -> None:
        self.x, weight = gaussian(m, k), prepacked(kind, n, k)
        count = timing.copies_for(self.x.new_empty(n, k // 4)) if m < 512 else 2
        self.copies = [copy.deepcopy(weight) for _ in range(count)]

    def run(self, copy: int) -> None:
        qgemm.linear(self.x, self.copies[copy])


class MixedLayer:
    """`fused_moe` with `m` choices, dealt as `Grouped` deals its rows."""

    def __init__(self, kind: str, m: int, hidden: int, inner: int, groups: int) -> None:
        self.w13 = prepacked(kind, groups, 2 * inner, hidden)
        self.w2 = prepacked(kind, groups, hidden, inner)
        self.x = gaussian(-(-m // TOPK), hidden)
        self.weights = gaussian(len(self.x), TOPK, dtype=torch.float32)
        draws = range(timing.copies_for(self.x.new_empty(min(m, groups), hidden, inner)))
        self.copies = [torch.randint_like(self.weights, groups).int() for _ in draws]

    def run(self, copy: int) -> None:
        qgemm.fused_moe(self.x, self.w13, self.w2, None, None, self.weights, self.copies[copy])


def draw(kind: str, *shape: int) -> Any:
    grouped = len(shape) > 3
    if kind in MIXED_KINDS:
        return (MixedLayer if grouped else Mixed)(kind, *shape)
    return (Grouped if grouped else Sparse if kind in SPARSE_KINDS else Gemm.draw)(kind, *shape)


def time_plans(gemm: Any, plans: list[_plan.Plan], floor: float) -> dict[str, float]:
    """A tiny ordinary kernel follows every other call: a model has both kinds of neighbour."""
    spacer = torch.empty(1, device="cuda")
    calls = itertools.count()

    def pinned_run(pin: tuple[int, ...]) -> timing.Run:
        def run(copy: int) -> None:
            with tuning.pinned(pin):
                gemm.run(copy)
            if next(calls) % 2:
                spacer.zero_()

        return run

    runs = {plan.name: pinned_run(plan.pin) for plan in plans}
    copies = len(gemm.copies)
    launches = min(24, round(GRAPH_MICROSECONDS / floor))
    # A long GEMM heats the card, whose clock then swings: only more rounds even that out.
    rounds = 3 if floor < HOT_MICROSECONDS else 11
    times = timing.time_runs(runs, "cuda", copies=copies, launches=max(launches, 2), rounds=rounds)
    return {name: round(time, 2) for name, time in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--shapes", type=Path, help="a JSON list of [kind, M, N, K, groups?]")
    parser.add_argument("--grouped", action="store_true", help="take the grouped default shapes")
    parser.add_argument("--sparse", action="store_true", help="take the 2:4 default shapes")
    parser.add_argument("--mixed", action="store_true", help="take the prepacked default shapes")
    parser.add_argument("--plans", type=int, default=30, help="plans to time for each shape")
    args = parser.parse_args()

    clusters, rates = tuning.device_clusters(), tuning.device_rates()
    device, rows = _plan.Device(clusters, *rates), []
    card = {"device": torch.cuda.get_device_name(), "clusters": clusters, "rates": rates}
    kinds = SPARSE_KINDS if args.sparse else tuple(MIXED_KINDS) if args.mixed else KINDS
    shapes = default_shapes(kinds, args.grouped)
    if args.shapes:
        shapes = json.loads(args.shapes.read_text())
    for kind, m, n, k, *groups in tqdm(shapes, disable=None):
        problems = planner_problems(kind, m, n, k, *groups)
        problem, plans = problems[0], [each[0] for each in candidates(problems, device).values()]
        estimates = dict(zip(plans, _plan.estimates(plans, problem, device), strict=True))
        plans.sort(key=estimates.__getitem__)
        # Some come from further down, so that a fit can find out what it has wrongly dismissed.
        sure = 2 * args.plans // 3
        others = plans[sure : 4 * args.plans]
        plans = plans[:sure] + random.Random(m).sample(others, min(len(others), args.plans - sure))
        random.Random(n).shuffle(plans)  # so that the card's heat favours none
        gemm = draw(kind, m, n, k, *groups)
        matrices = min(m, *groups) if groups else 1
        floor = least_microseconds(2 * m * n * k, m * k + matrices * n * k + 2 * m * n)
        times = time_plans(gemm, plans, floor)
        rows.append({"kind": kind, "shape": [m, n, k, *groups], "microseconds": times})
        args.output.write_text(json.dumps(card | {"rows": rows}))


if __name__ == "__main__":
    main()
