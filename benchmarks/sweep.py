"""Time the planner's most promising plans on a Hopper card, for `fit.py` to calibrate it with."""

import argparse
import itertools
import json
import random
from pathlib import Path

import torch
from problems import Product, floor_microseconds
from tqdm import tqdm

from qgemm import _plan, _timing
from qgemm._backends.hopper import tuning

KINDS = ("fp8", "int8", "block")
GRAPH_MICROSECONDS = 200


def problem_of(kind: str, m: int, n: int, k: int) -> _plan.Problem:
    operands = _plan.Operands.int8 if kind == "int8" else _plan.Operands.e4m3
    return _plan.Problem(m, n, k, operands, promoted=kind == "block", aligned_output=n % 8 == 0)


def time_plans(product: Product, pins: list[tuple[int, ...]], floor: float) -> list[float]:
    """A tiny ordinary kernel follows every other call, since a model has both kinds of neighbour."""
    spacer = torch.empty(1, device="cuda")
    calls = itertools.count()

    def pinned_run(pin: tuple[int, ...]) -> _timing.Run:
        def run(copy: int) -> None:
            with tuning.pinned(pin):
                product.run(copy)
            if next(calls) % 2:
                spacer.zero_()

        return run

    runs = {str(index): pinned_run(pin) for index, pin in enumerate(pins)}
    copies = len(product.copies)
    launches = min(24, round(GRAPH_MICROSECONDS / floor))
    times = _timing.time_runs(runs, "cuda", copies=copies, launches=max(launches, 2), rounds=3)
    return [round(time, 3) for time in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--shapes", type=Path, help="a JSON list of [kind, M, N, K]")
    parser.add_argument("--plans", type=int, default=60, help="plans to time for each shape")
    args = parser.parse_args()

    clusters = tuning.device_clusters()
    device, rows = _plan.Device(clusters), []
    for kind, m, n, k in tqdm(json.loads(args.shapes.read_text()), disable=None):
        problem = problem_of(kind, m, n, k)
        plans = _plan.candidates(problem, device)
        plans.sort(key=lambda plan: _plan.estimate(plan, problem, device))
        # Some come from further down, so that a fit can find out what it has wrongly dismissed.
        sure = 2 * args.plans // 3
        others = plans[sure : 4 * args.plans]
        plans = plans[:sure] + random.Random(m).sample(others, min(len(others), args.plans - sure))
        pins = [plan.pin for plan in plans]
        times = time_plans(Product.draw(kind, m, n, k), pins, floor_microseconds(m, n, k))
        rows.append({"kind": kind, "shape": [m, n, k], "pins": pins, "microseconds": times})
        sweep = {"device": torch.cuda.get_device_name(), "clusters": clusters, "rows": rows}
        args.output.write_text(json.dumps(sweep))


if __name__ == "__main__":
    main()
