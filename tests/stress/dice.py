"""The choices that make a trial from a seed."""

import math
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from tests.support.cases import Case
from tests.support.operands import BF16, FP16, FP32, LAYOUTS, Draw

FLOATS = (BF16, FP16, FP32)
# For a square argument whose strides say which axis is which. Transposed, it is another problem.
UNTRANSPOSED = [layout for layout in LAYOUTS if layout != "transposed"]
# Of a GEMM's three matrices together. Drawing and checking them takes a few milliseconds.
ELEMENTS = 120_000


class Trial(NamedTuple):
    case: Case
    shape: tuple[int, int, int]
    arguments: dict  # on the CPU
    layouts: dict  # of each argument
    plan: str = ""  # what `pin` forces
    pin: Callable[[], AbstractContextManager] = nullcontext

    def __str__(self):
        views = {name: layout for name, layout in self.layouts.items() if layout != "dense"}
        parts = [repr(self.case).replace("torch.", ""), f"M, N, K = {self.shape}", views, self.plan]
        return "; ".join(str(part) for part in parts if part)


class Dice:
    """Triton compiles for each dtype, option, layout and kind of size, which takes seconds.

    So on that backend `form` makes those choices, and is the same for many seeds. The seed then
    draws the values, and moves the sizes as far as needs no other kernel.
    """

    def __init__(self, seed, backend, form):
        self.native, self.compiles = backend == "hopper", backend == "triton"
        self.own, self.draw = random.Random(seed), Draw(seed)
        self.form = random.Random(form) if self.compiles else self.own

    def pick(self, *options):
        return self.form.choice(options)

    def chance(self, share):
        return self.form.random() < share

    def size(self, most):
        """From 1 to about `most`, at every scale, and often at or beside a multiple."""
        size = round(most ** math.sqrt(self.form.random()))
        step = self.pick(1, 1, 8, 16, 16, 16, 128)
        if 1 < step <= 2 * size:
            size = round(size / step + 0.01) * step + self.pick(0, 0, 0, 0, -1, 1)
        return size

    def shape(self, most, elements=ELEMENTS, multiples=(1, 1, 1), least=None):
        """(M, N, K). Unless there is a `least`, one of them is 0 now and then."""
        while True:
            sizes = zip(map(self.size, most), least or (1, 1, 1), multiples, strict=True)
            m, n, k = shape = [-(-max(size, low) // step) * step for size, low, step in sizes]
            if m * n + m * k + n * k <= elements:
                break
        if self.compiles:
            shape = [self._nearby(size) for size in shape]
            return (0 if self.own.random() < 0.02 else shape[0], *shape[1:])
        if least is None and self.chance(0.03):
            shape[self.pick(0, 1, 2)] = 0
        return tuple(shape)

    def _nearby(self, size):
        """With the same remainder of 16, next power of two, and count of 64s, whole or not."""
        floor = max((size - 1) // 64 * 64, 2 ** (size - 1).bit_length() // 2)
        return size if size % 64 == 0 else self.own.randrange(size, floor, -16)

    def trial(self, case, shape, allowed=None):
        """`allowed` narrows the layouts of the arguments that it names."""
        arguments = case.arguments(*shape, self.draw)
        share, allowed = self.pick(0, 0.3, 1), allowed or {}
        layouts = {}
        for name in arguments:
            options = allowed.get(name, LAYOUTS)
            layouts[name] = self.pick(*options) if self.chance(share) else next(iter(options))
        return Trial(case, shape, arguments, layouts)


class Source(NamedTuple):
    """Draws trials of one op. Each backend gets so many of the seeds in a cycle."""

    op: str
    draw: Callable[[Dice], Trial]
    hopper: int = 0  # none, where Hopper has no kernel of its own
    triton: int = 2
    reference: int = 2
