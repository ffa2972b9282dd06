"""Cases for `addmm`, as cases.py describes them, and their oracle."""

from dataclasses import dataclass

import torch

import qgemm
from tests.support import oracles
from tests.support.cases import Case
from tests.support.operands import BF16, FP32, poisoned
from tests.support.reduce_cases import stored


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
    kernel: str | None = None
    # For an FP8 `dtype`: that of mat2, and that of the bias and the result.
    other: torch.dtype | None = None
    out: torch.dtype | None = None

    tokens = "mat1"

    def arguments(self, m, n, k, draw):
        def values(dtype, *shape):
            exact = draw.exact or self.dtype.itemsize == 1  # as FP8's tensor cores need
            return (draw.integers(-4, 4, *shape).float() if exact else draw.normal(*shape)).to(
                dtype
            )

        dtypes, result = (self.dtype, self.other or self.dtype), self.out or self.dtype
        mat1, mat2 = (
            values(dtype, *shape) if letter == "r" else values(dtype, *shape[::-1]).t()
            for dtype, shape, letter in zip(dtypes, ((m, k), (k, n)), self.layout, strict=True)
        )
        bias = values(result, *({"m": m, "n": n, "1": 1}[letter] for letter in self.bias))
        out = {name: poisoned(m, n, dtype=result) for name in self.writes}
        return {"bias": bias, "mat1": mat1, "mat2": mat2, **out}

    def call(self, **arguments):
        return (qgemm.addmm(**arguments, beta=self.beta, alpha=self.alpha, kernel=self.kernel),)

    def check(self, arguments, results):
        inputs = (arguments[name] for name in ("bias", "mat1", "mat2"))
        (result,), (exact, error) = results, exact_addmm(*inputs, self.beta, self.alpha)
        assert result.dtype == (self.out or self.dtype)
        if result.itemsize == 1:  # of small integers, which float32 holds exactly
            assert torch.equal(result.cpu().float(), stored(exact.cpu(), result.dtype).float())
        else:
            oracles.assert_rounded_once(result, exact, error)


ADDMM = Addmm("addmm")
ADDMM_FLOAT32 = Addmm("addmm_float32", FP32, "rr", "mn", writes=())
