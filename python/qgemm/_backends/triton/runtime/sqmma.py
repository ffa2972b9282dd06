"""MUSA's compiler reads from the environment whether to use its matrix instructions."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from qgemm._backends.triton.runtime import launch as launcher
from qgemm._backends.triton.runtime import traits

_VARIABLE = "MUSA_ENABLE_SQMMA"
_lock = threading.Lock()
_compiled: set[tuple[Any, ...]] = set()


def launch(enable: bool, kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Launch a kernel. If that may compile it for MUSA, SQMMA is on for it or off, by `enable`."""
    if traits.row(args[0].device) != "musa":
        launcher.launch(kernel, programs, *args, **constants)
        return
    variant = (kernel.__name__, *map(_kind, args), *constants.items())
    with contextlib.nullcontext() if variant in _compiled else _variable("1" if enable else None):
        launcher.launch(kernel, programs, *args, **constants)
    _compiled.add(variant)


def _kind(argument: Any) -> Any:
    """All that Triton may specialise a kernel on."""
    argument = getattr(argument, "base", argument)  # of a descriptor
    if isinstance(argument, Tensor):
        return argument.device, argument.dtype, argument.data_ptr() % 16 == 0
    if isinstance(argument, int):
        return argument == 1, argument % 16 == 0, argument < 2**31
    return type(argument)


@contextlib.contextmanager
def _variable(value: str | None) -> Iterator[None]:
    with _lock:
        callers = os.environ.get(_VARIABLE)
        _set(value)
        try:
            yield
        finally:
            _set(callers)


def _set(value: str | None) -> None:
    if value is None:
        os.environ.pop(_VARIABLE, None)
    else:
        os.environ[_VARIABLE] = value
