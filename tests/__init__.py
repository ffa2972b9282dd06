"""A package, so that `tests/kernels` does not stand in for the library of that name."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
