"""Picks the backend that serves a call: the device's own, unless one is forced."""

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from qgemm import _trace
from qgemm._backends.hopper import native
from qgemm._backends.protocol import Backend

NAMES = ("hopper", "triton", "reference")
OLDEST_CAPABILITY = 80  # Triton's tensor-core code starts at Ampere
# AMD's cards are "cuda" too. The other two are names that torch_musa and torch_npu give to
# PrivateUse1, which the ops are registered for whether or not it has a name yet.
_ACCELERATORS = ("cuda", "musa", "npu")

_forced: str | None = None
_diversions = 0
_diversions_lock = threading.Lock()


def select(op: str, device: torch.device) -> Backend:
    """The backend that runs `op` on `device`, noted for `explain`."""
    name, reason = choose(device)
    if _trace.state.calls is not None:
        _trace.state.calls.append(_trace.Call(op, name, reason))
    return named(name)


def choose(device: torch.device) -> tuple[str, str]:
    """The name of the backend for tensors on `device`, and the reason for it."""
    name = _forced
    if name is None:
        return _default(device)
    if cause := obstacle(name, device):
        raise RuntimeError(f"The {name} backend is forced, but cannot run on {device}: {cause}.")
    return name, "qgemm.backend forces it"


def obstacle(name: str, device: torch.device) -> str | None:
    """Why backend `name` cannot run on `device`, or None if it can."""
    if name == "hopper":
        return native.obstacle(device)
    if name == "triton":
        return _triton_obstacle(device)
    return None


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run every op inside the `with` block on one backend: "hopper", "triton" or "reference".

    The choice holds for the whole process, not only for this thread. An op on a device that the
    backend cannot serve raises a RuntimeError.
    """
    global _forced
    if name not in NAMES:
        raise ValueError(f"The backend's name is {name!r}. It must be one of {NAMES}.")
    outer, _forced = _forced, name
    try:
        with contextlib.nullcontext() if name == "hopper" else through_python():
            yield
    finally:
        _forced = outer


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
    with _diversions_lock:
        _diversions += change
        native.divert(_diversions > 0)


@functools.cache
def named(name: str) -> Any:
    """The backend called `name`, imported on first use."""
    return importlib.import_module(f"{__name__}.{name}")


@functools.cache
def _default(device: torch.device) -> tuple[str, str]:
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
