"""The record that `qgemm.explain` reads: each op's backend, and the kernels that it launches."""

import threading
from dataclasses import dataclass, field


@dataclass
class Call:
    """One op, the backend that served it and why, and a line for each kernel."""

    op: str
    backend: str
    reason: str
    kernels: list[str] = field(default_factory=list)


class _State(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] | None = None


state = _State()


def active() -> bool:
    return state.calls is not None


def kernel(description: str) -> None:
    """Add a kernel to the op that is running, if anyone is listening."""
    if state.calls:
        state.calls[-1].kernels.append(description)
