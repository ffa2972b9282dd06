"""Loads and calls the compiled op library, and says why a device cannot use it."""

import functools
from pathlib import Path
from typing import Any

import torch

from qgemm._core import trace

_LIBRARY = Path(__file__).parents[2] / "libqgemm_ops.so"
_HOPPER = (9, 0)


@functools.cache
def load() -> str | None:
    """Register the native kernels, once the schemas exist. Returns the cause if that fails."""
    if not _LIBRARY.exists():
        return "qgemm was installed without its native library, which needs nvcc to build"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build"
    try:
        torch.ops.load_library(str(_LIBRARY))
    except OSError as error:
        return f"the native library does not load: {error.__cause__ or error}"
    return None


def is_hopper(device: torch.device) -> bool:
    # AMD's MI200 reports 9.0 too.
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) == _HOPPER


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why the Hopper kernels cannot run on `device`, or None if they can."""
    if not is_hopper(device):
        return f"{device} is not a Hopper card"
    return load() or torch.ops.qgemm_hopper.driver_obstacle() or None


def divert(to_python: bool) -> None:
    """Make the ops that start in C++ hand every call to Python, or stop doing so."""
    if load() is None:
        torch.ops.qgemm_hopper.divert(to_python)


def set_batch_invariant(on: bool) -> None:
    if load() is None:
        torch.ops.qgemm_hopper.set_batch_invariant(on)


@functools.cache
def op(name: str) -> Any:
    return getattr(torch.ops.qgemm_hopper, name).default


def launch(name: str, *arguments: Any) -> Any:
    """Call a native op, and note for `explain` the kernels that it launches."""
    if trace.state.calls is None:
        return op(name)(*arguments)
    op("start_trace")()
    try:
        return op(name)(*arguments)
    finally:
        for line in op("stop_trace")().splitlines():
            trace.kernel(line)


@functools.lru_cache(maxsize=4096)
def ask(name: str, *arguments: int | str) -> int:
    """A limit or a size, which depends on nothing but its arguments."""
    return op(name)(*arguments)


limit = functools.partial(ask, "limit")


@functools.cache
def lacks(activation: str | None, gated: bool) -> str | None:
    """The reason, if the native kernels do not have `activation`."""
    if activation is None or activation in op("activations")(gated).split():
        return None
    return f"the native kernels lack the activation {activation!r}"
