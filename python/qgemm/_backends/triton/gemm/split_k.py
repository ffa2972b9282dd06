"""Ends a GEMM whose K was split."""

from typing import Any

from torch import Tensor

from qgemm._backends.triton.gemm.dense_kernel import SPLIT_COLUMNS, reduce_splits
from qgemm._backends.triton.reduce.launcher import reduce
from qgemm._backends.triton.runtime import dependent_launch, traits
from qgemm._backends.triton.runtime.launch import launch
from qgemm._core.problems import Reduce
from qgemm._core.sizes import ceil_div


def finish_split_k(
    out: Tensor,
    totals: Tensor,
    inputs: list[Any],
    activation: str | None,
    headroom: float,
    fraction_bits: int,
) -> None:
    """`totals` is [splits * M, N], and `inputs` are what `epilogue_inputs` gives."""
    m, n = out.shape
    splits, across = len(totals) // m, ceil_div(n, SPLIT_COLUMNS.value)
    bare = activation is None and headroom == 1 and all(each is None for each in inputs)
    options = dependent_launch.options(traits.of(out.device))
    if bare and totals.is_floating_point() and not options:  # `reduce` would start late
        reduce(Reduce(out, totals.view(splits, m, n), 0))
        return
    arguments = out, *out.stride(), totals, splits, m, n, across, *inputs
    constants = {"ACTIVATION": activation, "HEADROOM": headroom, "FRACTION_BITS": fraction_bits}
    launch(reduce_splits, m * across, *arguments, **constants, **options)
