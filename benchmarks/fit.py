"""Calibrate the planner's cost model on sweeps, and say how far its picks are from their best."""

import argparse
import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import qgemm._plan as _plan
from sweep import candidates, planner_problems

CONSTANTS = Path(__file__).parents[1] / "csrc/plan/costs.inc"
LEVEL_WEIGHT = 0.3  # a shape's own level hardly matters: only the order of its plans does
PRIOR_WEIGHT = 0.02  # holds a constant that the sweep says nothing about


@dataclass
class Shape:
    """The GEMMs of one call, and the plans that were timed on it."""

    label: str
    problems: list[_plan.Problem]
    device: _plan.Device
    plans: list[list[_plan.Plan]]  # for each problem
    times: np.ndarray

    def estimates(self, constants: np.ndarray) -> np.ndarray:
        pairs, values = zip(self.plans, self.problems, strict=True), constants.tolist()
        return np.sum([_plan.estimates(*pair, self.device, values) for pair in pairs], axis=0)

    def regret(self, constants: np.ndarray) -> float:
        """How much slower the pick is than the fastest plan."""
        return self.times[self.estimates(constants).argmin()] / self.times.min() - 1

    def residuals(self, constants: np.ndarray) -> np.ndarray:
        """Plans count as far as they are contenders, by the clock or by the model."""
        estimates = self.estimates(constants)
        behind = np.minimum(self.times / self.times.min(), estimates / estimates.min())
        weights = behind**-8 / (behind**-8).sum()
        errors = np.log(estimates / self.times)
        return np.sqrt(weights) * (errors - (1 - LEVEL_WEIGHT) * (weights @ errors))


def load(path: Path) -> list[Shape]:
    sweep, shapes = json.loads(path.read_text()), []
    device = _plan.Device(sweep["clusters"], *sweep["rates"])
    for row in sweep["rows"]:
        problems = planner_problems(row["kind"], *row["shape"])
        known = candidates(problems, device)
        timed = {name: time for name, time in row["microseconds"].items() if name in known}
        label = f"{row['kind']} {'x'.join(map(str, row['shape']))}"
        plans = [list(each) for each in zip(*map(known.get, timed), strict=True)]
        shapes.append(Shape(label, problems, device, plans, np.array(list(timed.values()))))
    return shapes


def fit(shapes: list[Shape], start: np.ndarray, free: np.ndarray) -> np.ndarray:
    """`free` says which constants may move."""

    def constants(logs: np.ndarray) -> np.ndarray:
        moved = start.copy()
        moved[free] *= np.exp(logs)
        return moved

    def residuals(logs: np.ndarray) -> np.ndarray:
        errors = [shape.residuals(constants(logs)) for shape in shapes]
        return np.concatenate([*errors, PRIOR_WEIGHT * logs])

    return constants(least_squares(residuals, np.zeros(free.sum()), max_nfev=30).x)


def report(title: str, shapes: list[Shape], constants: np.ndarray) -> None:
    regrets = np.array([shape.regret(constants) for shape in shapes])
    print(
        f"{title}: over {len(shapes)} shapes, picks trail the best by {regrets.mean():.1%}"
        f" on average, {np.median(regrets):.1%} at the median and {regrets.max():.1%} at worst"
        f" ({shapes[regrets.argmax()].label})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", type=Path, help="files that sweep.py wrote")
    parser.add_argument("--write", action="store_true", help=f"fit, and rewrite {CONSTANTS.name}")
    parser.add_argument("--only", default="", help="fit only constants whose names start so")
    args = parser.parse_args()

    values, names = zip(
        *re.findall(r"^(\S+), +// (\w+)$", CONSTANTS.read_text(), re.M), strict=True
    )
    constants = np.array(values, dtype=float)
    shapes = [shape for path in args.sweeps for shape in load(path)]
    report("now", shapes, constants)
    if args.write:
        free = np.array([name.startswith(args.only) for name in names])
        report("held out", shapes[1::2], fit(shapes[::2], constants, free))
        constants = fit(shapes, constants, free)
        report("fitted", shapes, constants)
        lines = [f"{value:.4g},  // {name}\n" for value, name in zip(constants, names, strict=True)]
        CONSTANTS.write_text("".join(["// Written by benchmarks/fit.py.\n", *lines]))


if __name__ == "__main__":
    main()
