"""`qgemm.explain`: which backend and kernels a call takes, and why."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qgemm import _backends, _trace


@dataclass(repr=False)
class Explanation:
    """The qgemm ops that a function ran, in order."""

    calls: list[_trace.Call]

    def __repr__(self) -> str:
        lines = []
        for call in self.calls:
            lines.append(f"{call.op}: {call.backend}, because {call.reason}")
            lines.extend(f"  {kernel}" for kernel in call.kernels)
        return "\n".join(lines) or "no qgemm op ran"


def explain(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> Explanation:
    """Run `fn(*args, **kwargs)` and report the qgemm ops that it calls on this thread.

    Print the result, or read its `calls`: each has an `op`, a `backend`, the `reason` for that
    backend, and a line for each of its `kernels`.
    """
    calls: list[_trace.Call] = []
    outer, _trace.state.calls = _trace.state.calls, calls
    try:
        with _backends.through_python():
            fn(*args, **kwargs)
    finally:
        _trace.state.calls = outer
        if outer is not None:
            outer.extend(calls)
    return Explanation(calls)
