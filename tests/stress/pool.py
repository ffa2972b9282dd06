"""Hands trials to processes, and notices one that hangs or dies."""

import collections
import itertools
import multiprocessing
import multiprocessing.connection
import time

import torch

from tests.stress import plans, runner
from tests.stress import seeds as table

BATCH = 20  # trials that go to the card together
_BATCHES_A_TASK = 8
_START_SECONDS = 300  # for a process to import torch


def prepare():
    """Call once in a process that will run trials."""
    torch.set_num_threads(1)
    if "triton" in runner.available_backends() and not torch.cuda.is_available():
        from tests.kernels.triton import interpreter

        interpreter.enable()


def _serve(connection, run):
    prepare()
    failures = []
    while True:
        connection.send((failures, plans.ran))
        failures = run(connection.recv())


def _tasks(seeds):
    """Each is a few batches of one lane, so that only one process compiles its Triton kernels.

    Those take longest, and go first. Every lane has its turn before any has a second.
    """
    lanes = collections.defaultdict(list)
    for seed in sorted(seeds, key=lambda seed: table.lane_of(seed).backend != "triton"):
        lanes[seed % len(table.LANES)].append(seed)
    each = (_runs_of(_BATCHES_A_TASK, _runs_of(BATCH, lane)) for lane in lanes.values())
    return collections.deque(filter(None, itertools.chain(*itertools.zip_longest(*each))))


def _runs_of(length, items):
    return [items[start : start + length] for start in range(0, len(items), length)]


class _Worker:
    def __init__(self, run):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, run), daemon=True)
        self.process.start()
        theirs.close()
        self.task, self.seeds, self.due = [], [], time.monotonic() + _START_SECONDS

    def give(self, patience):
        self.seeds, self.due = self.task.pop(0), time.monotonic() + patience
        self.connection.send(self.seeds)

    def answer(self):
        """Its failures and its kernels, or a text that says why there will be none, or None."""
        if not self.connection.poll():
            return "The process hung." if time.monotonic() > self.due else None
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join(10)
            return f"The process died, with status {self.process.exitcode}."


def outcomes(seeds, processes, seconds, patience, run=runner.run):
    """Yields the seeds that have been checked, their failures, and the kernels that have run."""
    tasks, end = _tasks(seeds), time.monotonic() + seconds
    workers = [_Worker(run) for _ in range(min(processes, len(tasks)))]
    try:
        while workers:
            multiprocessing.connection.wait([worker.connection for worker in workers], 0.2)
            for worker in list(workers):
                if (answer := worker.answer()) is None:
                    continue
                lost = isinstance(answer, str)
                if lost and not worker.seeds:
                    raise RuntimeError(f"A worker did not start. {answer}")
                if lost:
                    yield [], [runner.Failure(tuple(worker.seeds), answer)], set()
                    if len(worker.seeds) > 1:  # one at a time, to find which it was
                        tasks.appendleft(_runs_of(1, worker.seeds))
                else:
                    yield worker.seeds, *answer
                goes_on = time.monotonic() < end and (tasks or (worker.task and not lost))
                if goes_on and not lost:
                    worker.task = worker.task or tasks.popleft()
                    worker.give(patience)
                    continue
                worker.process.kill()
                workers.remove(worker)
                if goes_on:
                    workers.append(_Worker(run))
    finally:
        for worker in workers:
            worker.process.kill()
