"""Time the planner's most promising plans on a Hopper card, for `fit.py` to calibrate it with."""

import argparse
import itertools
import json
import random
from pathlib import Path

import torch
from tqdm import tqdm

import qgemm._plan as _plan
from problems import Product, floor_microseconds
from qgemm import _timing
from qgemm._backends.hopper import tuning

KINDS = ("fp8", "int8", "block")
GRAPH_MICROSECONDS = 200
HOT_MICROSECONDS = 20
TOKENS = (1, 12, 16, 30, 64, 90, 128, 160, 256, 330, 512, 700, 1024, 2000, 4096)
# N and K, from Llama 3, DeepSeek-V3 and shards of them.
LAYERS = (
    *((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (1280, 8192), (8192, 1024)),
    *((2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048), (3072, 3072)),
)


def default_shapes() -> list[tuple[str, int, int, int]]:
    """Each kind gets every other point of the grid."""
    points = enumerate(itertools.product(LAYERS, TOKENS))
    return [
        (kind, m, n, k)
        for index, ((n, k), m) in points
        for turn, kind in enumerate(KINDS)
        if (index + turn) % 2
    ]


def planner_problem(kind: str, m: int, n: int, k: int) -> _plan.Problem:
    operands = _plan.Operands.int8 if kind == "int8" else _plan.Operands.e4m3
    return _plan.Problem(m, n, k, operands, promoted=kind == "block", aligned_output=n % 8 == 0)


def time_plans(product: Product, plans: list[_plan.Plan], floor: float) -> dict[str, float]:
    """A tiny ordinary kernel follows every other call: a model has both kinds of neighbour."""
    spacer = torch.empty(1, device="cuda")
    calls = itertools.count()

    def pinned_run(pin: tuple[int, ...]) -> _timing.Run:
        def run(copy: int) -> None:
            with tuning.pinned(pin):
                product.run(copy)
            if next(calls) % 2:
                spacer.zero_()

        return run

    runs = {plan.name: pinned_run(plan.pin) for plan in plans}
    copies = len(product.copies)
    launches = min(24, round(GRAPH_MICROSECONDS / floor))
    # A long product heats the card, whose clock then swings: only more rounds even that out.
    rounds = 3 if floor < HOT_MICROSECONDS else 11
    times = _timing.time_runs(runs, "cuda", copies=copies, launches=max(launches, 2), rounds=rounds)
    return {name: round(time, 2) for name, time in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--shapes", type=Path, help="a JSON list of [kind, M, N, K]")
    parser.add_argument("--plans", type=int, default=30, help="plans to time for each shape")
    args = parser.parse_args()

    clusters = tuning.device_clusters()
    device, rows = _plan.Device(clusters), []
    shapes = json.loads(args.shapes.read_text()) if args.shapes else default_shapes()
    for kind, m, n, k in tqdm(shapes, disable=None):
        problem = planner_problem(kind, m, n, k)
        plans = _plan.candidates(problem, device)
        estimates = dict(zip(plans, _plan.estimates(plans, problem, device), strict=True))
        plans.sort(key=estimates.__getitem__)
        # Some come from further down, so that a fit can find out what it has wrongly dismissed.
        sure = 2 * args.plans // 3
        others = plans[sure : 4 * args.plans]
        plans = plans[:sure] + random.Random(m).sample(others, min(len(others), args.plans - sure))
        random.Random(n).shuffle(plans)  # so that the card's heat favours none
        times = time_plans(Product.draw(kind, m, n, k), plans, floor_microseconds(m, n, k))
        rows.append({"kind": kind, "shape": [m, n, k], "microseconds": times})
        sweep = {"device": torch.cuda.get_device_name(), "clusters": clusters, "rows": rows}
        args.output.write_text(json.dumps(sweep))


if __name__ == "__main__":
    main()
