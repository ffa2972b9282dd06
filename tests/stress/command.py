"""Runs seeded random calls of every op against the oracles. See docs/development.md."""

import argparse
import collections
import faulthandler
import math
import os
import sys
import time

from tests.stress import plans, pool, runner
from tests.stress import seeds as table

SHOWN_FAILURES = 3  # in full, of each op on each backend


def parse(words):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--count", type=int, default=1000, help="how many cases to run")
    add("--processes", type=int, default=len(os.sched_getaffinity(0)))
    add("--seconds", type=float, default=math.inf, help="start no case after this long")
    add("--first", type=int, default=0, help="the seed to start from")
    add("--family", nargs="+", choices=table.FAMILIES, default=list(table.FAMILIES))
    add("--backend", nargs="+", choices=table.BACKENDS, help="by default, all that can run")
    add("--seeds", type=int, nargs="+", help="run just these, one at a time, in this process")
    add("--patience", type=float, default=60, help="seconds without a result that make a hang")
    add(
        "--sanitizer",
        action="store_true",
        help="for compute-sanitizer: one process, and an exact allocation for each tensor",
    )
    options = parser.parse_args(words)
    if options.sanitizer:
        # torch reads this as CUDA starts. Its cache would hide each tensor's end.
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    backends = runner.available_backends()
    options.backend = options.backend or backends
    for name in (*options.backend, *(table.lane_of(seed).backend for seed in options.seeds or ())):
        if name not in backends:
            parser.error(f"the {name} backend cannot run here, only {' and '.join(backends)}")
    return options


def one_at_a_time(seeds, options):
    """Names each case before it runs, so that a hang or a sanitizer's report follows its seed."""
    pool.prepare()
    end = time.monotonic() + options.seconds
    for seed in seeds:
        if time.monotonic() > end:
            return
        print(f"seed {seed}: {table.lane_of(seed)}", flush=True)
        faulthandler.dump_traceback_later(options.patience, exit=True, file=sys.__stderr__)
        failures = runner.run([seed], options.sanitizer)
        faulthandler.cancel_dump_traceback_later()
        yield [seed], failures, plans.ran


def print_counts(checked):
    counts = collections.Counter((e.source.op, e.backend) for e in map(table.lane_of, checked))
    ops = sorted({op for op, _ in counts})
    width = max(map(len, ops), default=0)
    print(f"{'op':{width}}", *(f"{backend:>10}" for backend in table.BACKENDS))
    for op in ops:
        print(f"{op:{width}}", *(f"{counts[op, b] or '-':>10}" for b in table.BACKENDS))


def main(words=None):
    """0 if every case ran and passed, 1 if any failed, and 2 if some did not run."""
    options, start = parse(words), time.monotonic()
    seeds = options.seeds or table.select(
        options.first, options.count, options.family, options.backend
    )
    if options.seeds or options.sanitizer:
        outcomes = one_at_a_time(seeds, options)
    else:
        outcomes = pool.outcomes(seeds, options.processes, options.seconds, options.patience)

    checked, kernels, failed = [], set(), collections.defaultdict(list)
    for done, failures, ran in outcomes:
        checked += done
        kernels |= ran
        for failure in failures:
            alike = failed[str(table.lane_of(failure.seeds[0]))]
            alike.append(failure.seeds)
            if len(alike) <= SHOWN_FAILURES:
                print(failure, flush=True)

    print_counts(checked)
    if any(table.lane_of(seed).backend == "hopper" for seed in checked):
        missed = [name for name in plans.kernel_names() if name not in kernels]
        print("Catalogue kernels that never ran:", " ".join(missed) or "none")
    for name, alike in failed.items():
        print(f"{len(alike)} failed of {name}. Seeds:", *(seeds[0] for seeds in alike[:20]))
    total, seconds = sum(map(len, failed.values())), time.monotonic() - start
    print(f"{len(checked)} of {len(seeds)} cases ran in {seconds:.0f} s, and {total} failed.")
    return 1 if total else 0 if seeds and len(checked) == len(seeds) else 2
