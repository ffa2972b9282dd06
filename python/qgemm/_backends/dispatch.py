"""Picks the kernel for a problem: the first that supports it, from the device's own backend on."""

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from qgemm._backends.hopper import native
from qgemm._core import invariance, trace
from qgemm._core.prepacked import unpacked
from qgemm._core.problems import Gemm, Kernel, Moe, Problem

NAMES = ("hopper", "triton", "reference")  # in the order that they are tried
# Hopper's CUTLASS kernels alone. They are tried first, but only where they are forced.
_CUTLASS = "cutlass"
_FORCIBLE = (_CUTLASS, *NAMES)
NATIVE = (_CUTLASS, "hopper")
OLDEST_CAPABILITY = 80  # Triton's tensor-core code starts at Ampere
# AMD's cards are "cuda" too. The other two are names that torch_musa and torch_npu give to
# PrivateUse1, which the ops are registered for whether or not it has a name yet.
_ACCELERATORS = ("cuda", "musa", "npu")

# The open `backend` blocks, oldest first. It is replaced whole, so readers need no lock.
_blocks: tuple["_Block", ...] = ()
_diversions = 0
_lock = threading.Lock()


class _Block(NamedTuple):
    name: str
    thread: int


class Dispatcher:
    """Runs problems on one backend, and hands those that it does not support to the next."""

    def __init__(self, name: str, reason: str, device: torch.device) -> None:
        self.name, self.reason, self.device = name, reason, device

    @functools.cached_property
    def _kernels(self) -> dict[type, Kernel]:
        return named(self.name).KERNELS

    @functools.cached_property
    def _next(self) -> "Dispatcher":
        later = _FORCIBLE[_FORCIBLE.index(self.name) + 1 :]
        name = next(name for name in later if not obstacle(name, self.device))
        return Dispatcher(name, self.reason, self.device)

    def run(self, problem: Problem) -> None:
        if self.name not in NATIVE:
            problem = _unpacked(problem)
        kind = "collective" if self.name == _CUTLASS else "native kernel"
        reason: str | None = f"this op has no {kind}"
        kernel = self._kernels.get(type(problem))
        if kernel is not None and (reason := kernel.unsupported(problem)) is None:
            return kernel.run(problem)
        if calls := trace.state.calls:
            calls[-1].backend, calls[-1].reason = self._next.name, str(reason)
        return self._next.run(problem)

    def run_each(self, problems: Sequence[Gemm]) -> None:
        """A backend's `FOREACH` takes a list of those that it supports. The rest run one by one."""
        foreach: Kernel | None = getattr(named(self.name), "FOREACH", None)
        together = []
        for problem in problems:
            if foreach is not None and foreach.unsupported(problem) is None:
                together.append(problem)
            else:
                self.run(problem)
        if foreach is not None and together:
            foreach.run(together)


def _unpacked(problem: Problem) -> Problem:
    """Only Hopper's kernels read prepacked weights."""
    if type(problem) is Gemm and problem.b.format.prepacked:
        return problem._replace(b=unpacked(problem.b))
    if type(problem) is Moe and problem.w13.format.prepacked:
        return problem._replace(w13=unpacked(problem.w13), w2=unpacked(problem.w2))
    return problem


def select(op: str, device: torch.device) -> Dispatcher:
    """What runs the problems of one call of `op`, which is noted for `explain`."""
    dispatcher = _forced(blocks, device) if (blocks := _blocks) else _default(device)
    if trace.state.calls is not None:
        trace.state.calls.append(trace.Call(op, dispatcher.name, dispatcher.reason))
    return dispatcher


def choose(device: torch.device) -> tuple[str, str]:
    """The name of the first backend that is tried for tensors on `device`, and the reason."""
    dispatcher = _forced(blocks, device) if (blocks := _blocks) else _default(device)
    return dispatcher.name, dispatcher.reason


def obstacle(name: str, device: torch.device) -> str | None:
    """Why backend `name` cannot run on `device`, or None if it can."""
    if name in NATIVE:
        return native.obstacle(device)
    if name == "triton":
        return _triton_obstacle(device)
    return None


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run every op inside the `with` block on one backend: "hopper", "triton" or "reference".

    "cutlass" is Hopper's backend, but with CUTLASS's collectives for each GEMM that they can run.

    The choice holds for the whole process, since autograd and compiled code run ops on other
    threads. Where blocks overlap, a thread follows its own innermost one, or else the newest. An op
    on a device that the backend cannot serve raises a RuntimeError.
    """
    global _blocks
    if name not in _FORCIBLE:
        raise ValueError(f"The backend's name is {name!r}. It must be one of {_FORCIBLE}.")
    block = _Block(name, threading.get_ident())
    with contextlib.nullcontext() if name == "hopper" else through_python():
        with _lock:
            _blocks += (block,)
        try:
            yield
        finally:
            with _lock:
                _blocks = tuple(each for each in _blocks if each is not block)


@contextlib.contextmanager
def batch_invariant() -> Iterator[None]:
    """Give each token's result the same bits, whatever else is in its batch.

    It holds for the whole process while any such block is open. A CUDA graph keeps the choice that
    held when it was captured.
    """
    _count_invariance(+1)
    try:
        yield
    finally:
        _count_invariance(-1)


def _count_invariance(change: int) -> None:
    with _lock:
        invariance.open_blocks += change
        native.set_batch_invariant(invariance.is_on())


@contextlib.contextmanager
def through_python() -> Iterator[None]:
    """While any such block is open, the ops that start in C++ hand every call to Python."""
    _count_diversion(+1)
    try:
        yield
    finally:
        _count_diversion(-1)


def _count_diversion(change: int) -> None:
    global _diversions
    with _lock:
        _diversions += change
        native.divert(_diversions > 0)


@functools.cache
def named(name: str) -> Any:
    """The backend called `name`, imported on first use."""
    module = "hopper.cutlass" if name == _CUTLASS else name
    return importlib.import_module(f"{__package__}.{module}")


def _forced(blocks: tuple[_Block, ...], device: torch.device) -> Dispatcher:
    own = [each for each in blocks if each.thread == threading.get_ident()]
    return _insisting((own or blocks)[-1].name, device)


@functools.cache
def _insisting(name: str, device: torch.device) -> Dispatcher:
    if cause := obstacle(name, device):
        raise RuntimeError(f"The {name} backend is forced, but cannot run on {device}: {cause}.")
    return Dispatcher(name, "qgemm.backend forces it", device)


@functools.cache
def _default(device: torch.device) -> Dispatcher:
    return Dispatcher(*_best(device), device)


def _best(device: torch.device) -> tuple[str, str]:
    if device.type == "cpu":
        return "reference", "the tensors are on the CPU"
    if device.type not in _ACCELERATORS:
        return "reference", f"qgemm has no kernels for {device.type} devices"
    reason = native.obstacle(device)
    if reason is None:
        return "hopper", f"{device} is a Hopper card"
    name = "triton"
    if cause := _triton_obstacle(device):
        name, reason = "reference", f"{reason}, and {cause}"
    if native.is_hopper(device):
        warnings.warn(
            f"qgemm uses its slower {name} backend on {device}, because {reason}.", stacklevel=2
        )
    return name, reason


@functools.cache
def _triton_obstacle(device: torch.device) -> str | None:
    try:
        interpreted = named("triton").INTERPRETED
    except ImportError as error:
        return f"Triton does not import ({error})"
    if device.type == "cpu" and not interpreted:
        return "Triton runs on a CPU only in its interpreter (TRITON_INTERPRET=1)"
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if 10 * major + minor < OLDEST_CAPABILITY:
            return f"Triton needs compute capability 8.0, not {major}.{minor}"
    return None
