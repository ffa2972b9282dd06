"""Runs trials in this process."""

import contextlib
import functools
import importlib.util
import traceback
from typing import NamedTuple

import numpy as np
import torch

import qgemm
from qgemm import _backends
from qgemm._backends import native
from tests.stress import seeds as table
from tests.stress.memory import Arena, Exact

_CPU, _CARD = torch.device("cpu"), torch.device("cuda", 0)
_THROUGH_PYTHON = 4  # one in so many native calls skips the entry in C++


class Failure(NamedTuple):
    seeds: tuple[int, ...]  # several, if a process hung or died with all of them under way
    what: str

    def __str__(self):
        seeds = " ".join(map(str, self.seeds))
        return (
            f"FAILED seed {seeds}: {table.lane_of(self.seeds[0])}\n{self.what}\n"
            f"Repeat it with: python tests/run_stress.py --seeds {seeds}\n"
        )


def available_backends():
    has_card = torch.cuda.is_available()
    available = {
        "hopper": has_card and native.is_hopper(_CARD) and native._LIBRARY.exists(),
        "triton": importlib.util.find_spec("triton") is not None,
        "reference": True,
    }
    return [name for name in table.BACKENDS if available[name]]


@functools.cache
def _memory(kind, device):
    return kind(device)


def _route(backend, seed):
    """Hopper is not forced, so that its calls can start in C++ as users' do."""
    if backend != "hopper":
        return qgemm.backend(backend)
    chosen, reason = _backends.choose(_CARD)
    assert chosen == backend, reason
    diverted = seed // len(table.LANES) % _THROUGH_PYTHON == 1
    return _backends.through_python() if diverted else contextlib.nullcontext()


@np.errstate(all="ignore")  # Triton's interpreter computes in numpy
def run(seeds, exact=False):
    """The failures among `seeds`, which are of one backend."""
    (backend,) = {table.lane_of(seed).backend for seed in seeds}
    device = _CARD if backend != "reference" and torch.cuda.is_available() else _CPU
    memory, waiting, failures = _memory(Exact if exact else Arena, device), list(seeds), []

    @contextlib.contextmanager
    def noting(seed, trial):
        try:
            yield
        except Exception:
            failures.append(Failure((seed,), f"{trial}\n{traceback.format_exc(-3).rstrip()}"))

    while waiting:
        placed, called = [], []
        while waiting and not (placed and memory.is_full):
            seed, spans = waiting.pop(0), []
            with noting(seed, "It could not be drawn."):
                trial = table.trial_of(seed)
                placed.append((seed, trial, memory.place(trial, spans), spans))
        memory.upload()
        for seed, trial, arguments, spans in placed:
            with noting(seed, trial):
                with _route(backend, seed), trial.pin():
                    results = memory.call(trial.case, arguments, spans)
                called.append((seed, trial, results, spans))
        memory.download()
        for seed, trial, results, spans in called:
            with noting(seed, trial):
                memory.check(trial, results, spans)
        memory.clear()
    return failures
