"""One problem, the contenders that solve it, and how they are checked and timed."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qgemm._cli import timing

Runs = dict[str, Callable[[int], Any]]  # each takes the index of the copy of the weights to read

CONTEXT = "torch bf16"  # shown, but no peer: it does other arithmetic
COPY = "copy"  # a peer that moves as many bytes, and has no result to check


@functools.cache
def installed(package: str) -> Any:
    """A peer's module, or vLLM's ops. vLLM's own DeepGEMM serves where there is no other."""
    name = "vllm._custom_ops" if package == "vllm" else package
    if not importlib.util.find_spec(package):
        if package != "deep_gemm" or not installed("vllm"):
            return None
        name = "vllm.third_party.deep_gemm"
    try:
        module = importlib.import_module(name)
    except Exception as refusal:  # it may be built for another torch, or find no CUDA toolkit
        _leave_out(package, refusal)
        return None
    if package == "deep_gemm":
        module.set_pdl(True)
    return torch.ops._C if package == "vllm" else module


def vllm_module(name: str) -> Any:
    """Contenders import when they are called, so that another version of vLLM is only left out."""
    return importlib.import_module(f"vllm.{name}")


def deferred(prepare: Callable[..., Callable[[int], Any]], *inputs: Any) -> Callable[[int], Any]:
    """A run that is prepared on its first call, so that a refusal then only leaves it out."""
    prepared = functools.cache(lambda: prepare(*inputs))
    return lambda copy: prepared()(copy)


def _leave_out(peer: str, refusal: Exception) -> None:
    cause = str(refusal).strip().partition("\n")[0]
    print(f"{peer} left out: {type(refusal).__name__}: {cause}", file=sys.stderr)


@dataclass
class Contest:
    label: str
    floor: float  # microseconds
    runs: Runs
    expected: Tensor  # in float32, from the first copy
    copies: int = 1
    tolerance: float = 0.02  # relative to the result's norm
    out: Tensor | None = None  # where contenders write, so that none passes on another's result
    decoders: dict[str, Callable[[Any], Tensor]] = field(default_factory=dict)  # untimed
    is_layer: bool = False  # whether to report each contender's error and memory
    # Microseconds that the ratio adds to a peer's time, for work that only qgemm does.
    allowances: dict[str, float] = field(default_factory=dict)

    def measure(self, apart: bool) -> dict[str, Any]:
        errors = self._errors()
        runs = {name: run for name, run in self.runs.items() if name in errors or name == COPY}
        times = timing.time_runs(runs, self.expected.device, copies=self.copies, apart=apart)
        others = times.keys() - {"qgemm", CONTEXT}
        peers = [times[name] + self.allowances.get(name, 0) for name in others]
        row = {"microseconds": times, "ratio": min(peers) / times["qgemm"] if peers else None}
        if self.is_layer:
            row |= {"error": errors, "peak_bytes": {n: peak_bytes(run) for n, run in runs.items()}}
        return row

    def _errors(self) -> dict[str, float]:
        """The error of each contender that takes this shape. A wrong result ends the benchmark."""
        errors = {}
        for name, run in self.runs.items():
            if name == COPY:
                continue
            if self.out is not None:
                self.out.fill_(torch.nan)
            try:
                result = run(0)
            except Exception as refusal:  # peers raise anything from assertions to import errors
                if name == "qgemm":
                    raise
                _leave_out(name, refusal)
                continue
            result = self.decoders[name](result) if name in self.decoders else result
            error = errors[name] = ((result - self.expected).norm() / self.expected.norm()).item()
            if name != CONTEXT and not error < self.tolerance:
                raise SystemExit(f"{name} is wrong, by {error:.1e} of the result's norm.")
        return errors


def peak_bytes(run: Callable[[int], Any]) -> int:
    """The most memory that a call holds at once, its result included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    run(0)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
