"""The three backends, and the dispatcher that tries their kernels in turn.

A backend is a module whose `KERNELS` maps each type of `_core.problems` to a `Kernel`.
"""

from qgemm._backends.dispatch import (
    NAMES,
    NATIVE,
    OLDEST_CAPABILITY,
    Dispatcher,
    backend,
    batch_invariant,
    choose,
    named,
    select,
    through_python,
)
from qgemm._backends.explain import explain
from qgemm._backends.hopper import native, tuning

__all__ = [
    "NAMES",
    "NATIVE",
    "OLDEST_CAPABILITY",
    "Dispatcher",
    "backend",
    "batch_invariant",
    "choose",
    "explain",
    "named",
    "native",
    "select",
    "through_python",
    "tuning",
]
