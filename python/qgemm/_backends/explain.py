"""`qgemm.explain`: which backend and kernels a call takes, and why."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qgemm._backends.dispatch import through_python
from qgemm._core import trace


@dataclass(repr=False)
class Explanation:
    """The qgemm ops that a function ran, in order."""

    calls: list[trace.Call]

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
    calls: list[trace.Call] = []
    outer, trace.state.calls = trace.state.calls, calls
    try:
        with through_python():
            fn(*args, **kwargs)
    finally:
        trace.state.calls = outer
        if outer is not None:
            outer.extend(calls)
    return Explanation(calls)
