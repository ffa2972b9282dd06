"""How large a call may be, on every backend. docs/limits.md gives each limit's reason.

Ops check as they run, where sizes are plain integers. A function that allocates before it reaches
its op checks too, but not while it is being compiled, since a check would then guard on M.
"""

import math
from collections.abc import Sequence

# Kernels count rows in int32, to the end of a tile past the edge. csrc/gemm/limits.h has it too.
LARGEST_SIZE = 2**31 - 2**16
# They number their tiles in int32, and a tile has 256 elements or more.
MOST_ELEMENTS = 2**38
# Sorting reads every choice once for each expert.
MOST_EXPERTS = 2**16

# How many terms int32 has room for: each is at most 128 * 128, or 255 * 128 less a zero point.
_LONGEST_INT8_SUM = (2**31 - 1) // (128 * 128)
_LONGEST_INT8_SUM_WITH_ZERO_POINTS = (2**31 - 1) // (255 * 128)

_SIZE, _ELEMENTS = "2^31 - 2^16", "2^38 elements"


def matrix(name: str, shape: Sequence[int]) -> tuple[int, int]:
    """The rows and columns of a tensor once its leading axes are flattened."""
    rows, columns = shape if len(shape) == 2 else (math.prod(shape[:-1]), shape[-1])
    if rows > LARGEST_SIZE or columns > LARGEST_SIZE:
        raise _too_large(name, shape, f"{_SIZE} rows, and as many columns")
    if rows * columns > MOST_ELEMENTS:
        raise _too_large(name, shape, _ELEMENTS)
    return rows, columns


def stack(name: str, shape: Sequence[int]) -> None:
    """A stack of matrices, which kernels may take as one, either way up."""
    count, rows, columns = shape if len(shape) == 3 else (math.prod(shape[:-2]), *shape[-2:])
    if (count or 1) * (rows if rows > columns else columns) > LARGEST_SIZE:
        raise _too_large(name, shape, f"{_SIZE} rows in all its matrices, and as many columns")
    if count * rows * columns > MOST_ELEMENTS:
        raise _too_large(name, shape, _ELEMENTS)


def axes(name: str, shape: Sequence[int]) -> None:
    """A tensor none of whose axes are flattened. An empty axis, once summed, gives a result."""
    if max(shape) > LARGEST_SIZE:
        raise _too_large(name, shape, f"{_SIZE} along each axis")
    if math.prod(filter(None, shape)) > MOST_ELEMENTS:
        raise _too_large(name, shape, f"{_ELEMENTS}, with an empty axis counted as one long")


def entries(name: str, shape: Sequence[int]) -> None:
    """A tensor each of whose elements is a row, or a CTA, to a kernel."""
    if math.prod(shape) > LARGEST_SIZE:
        raise _too_large(name, shape, f"{_SIZE} elements")


def experts(name: str, count: int) -> None:
    if count > MOST_EXPERTS:
        raise ValueError(f"{name} has {count} experts. It must have at most {MOST_EXPERTS}.")


def result(left: str, m: int, right: str, n: int) -> None:
    if m * n > MOST_ELEMENTS:
        raise ValueError(
            f"{left} and {right} give a result of shape {(m, n)}. It must have at most {_ELEMENTS}."
        )


def gemm(left: str, a: Sequence[int], right: str, b: Sequence[int]) -> None:
    """The operands of shapes `a` [..., K] and `b` [K, N], and their result."""
    (m, _), (_, n) = matrix(left, a), matrix(right, b)
    result(left, m, right, n)


def int8_sum(name: str, k: int, zero_points: bool = False) -> None:
    longest = _LONGEST_INT8_SUM_WITH_ZERO_POINTS if zero_points else _LONGEST_INT8_SUM
    if k > longest:
        kind = "an INT8 GEMM with zero points" if zero_points else "an INT8 GEMM"
        raise ValueError(
            f"{name} has K = {k}. For {kind} K must be at most {longest}, or int32 could overflow."
        )


def _too_large(name: str, shape: Sequence[int], most: str) -> ValueError:
    return ValueError(f"{name} has shape {tuple(shape)}. It must have at most {most}.")
