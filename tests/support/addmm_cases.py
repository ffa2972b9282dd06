"""Cases for `addmm`, as cases.py describes them, and their oracle."""

from dataclasses import dataclass

import torch

import qgemm
from tests.support import oracles
from tests.support.cases import Case
from tests.support.operands import BF16, FP32, poisoned


def exact_addmm(bias, mat1, mat2, beta=1, alpha=1):
    """The result in float64, and for each element a bound on the error of its float32 value."""
    mat1, mat2 = mat1.detach().double(), mat2.detach().double()
    added = beta * bias.detach().double() if beta else torch.zeros((), device=bias.device)
    size = abs(alpha) * (mat1.abs() @ mat2.abs())
    # Sums of integers do not round. Others may be cut off, as tensor cores do, at each addition.
    whole = all(torch.equal(each, each.round()) for each in (mat1, mat2))
    roundings = 3 if whole else 3 + 2 * len(mat2)
    return added + alpha * (mat1 @ mat2), oracles.ROUNDOFF * (roundings * size + 3 * added.abs())


@dataclass(frozen=True)
class Addmm(Case):
    dtype: torch.dtype = BF16
    layout: str = "rc"  # each operand is row-major or column-major
    bias: str = "n"  # a letter for each axis: m, n or 1
    beta: float = 0.5
    alpha: float = -2.0
    writes: tuple[str, ...] = ("out",)

    tokens = "mat1"

    def arguments(self, m, n, k, draw):
        def values(*shape):
            return (draw.integers(-4, 4, *shape) if draw.exact else draw.normal(*shape)).to(
                self.dtype
            )

        mat1, mat2 = (
            values(*shape) if letter == "r" else values(*shape[::-1]).t()
            for shape, letter in zip(((m, k), (k, n)), self.layout, strict=True)
        )
        bias = values(*({"m": m, "n": n, "1": 1}[letter] for letter in self.bias))
        out = {name: poisoned(m, n, dtype=self.dtype) for name in self.writes}
        return {"bias": bias, "mat1": mat1, "mat2": mat2, **out}

    def call(self, **arguments):
        return (qgemm.addmm(**arguments, beta=self.beta, alpha=self.alpha),)

    def check(self, arguments, results):
        inputs = (arguments[name] for name in ("bias", "mat1", "mat2"))
        assert results[0].dtype == self.dtype
        oracles.assert_rounded_once(results[0], *exact_addmm(*inputs, self.beta, self.alpha))


ADDMM = Addmm("addmm")
ADDMM_FLOAT32 = Addmm("addmm_float32", FP32, "rr", "mn", writes=())
