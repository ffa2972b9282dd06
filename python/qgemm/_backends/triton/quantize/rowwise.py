"""Launches the quantizers of one matrix to FP8 or INT8, under float32 scales."""

from typing import Any

import torch
from torch import Tensor

from qgemm._backends.triton.quantize import rowwise_kernels as kernels
from qgemm._backends.triton.runtime.launch import launch
from qgemm._core.formats import BLOCK, ScaleRule
from qgemm._core.problems import Quantize
from qgemm._core.sizes import ceil_div

_WIDE = {"ROWS": 4, "COLUMNS": 1024, "num_warps": 8}
_AMAX = _WIDE | {"ROWS": 8}
_NARROW = {"ROWS": 32, "COLUMNS": BLOCK, "num_warps": 8}
_SQUARE = {"ROWS": BLOCK, "COLUMNS": 32, "num_warps": 8}


def run(problem: Quantize) -> None:
    x, rows, rule, static = problem[:4]
    format, codes, scales, k, zero_points = rows[:5]
    assert scales is not None
    m, (height, width) = x.shape[0], format.block or (1, k)
    if format.granularity == "tensor" and not static:
        find_tensor_scale(scales, x, rule)
        static = True
    matrices = x, *x.stride(), m, k, codes.view(torch.int8), *codes.stride(), *_matrix(scales)
    if static:
        programs, across = _grid(x, _WIDE)
        launch(
            kernels.static_codes,
            programs,
            *(*matrices, across, height, width, zero_points, rule.lowest, rule.highest),
            FRACTION_BITS=format.element.fraction_bits,
            TILED=scales.numel() > 1,
            **_WIDE,
        )
        return
    tile = _SQUARE if height > 1 else _NARROW if width <= BLOCK else _WIDE
    across = ceil_div(k, width)
    launch(
        kernels.dynamic_codes,
        ceil_div(m, tile["ROWS"]) * across,
        *(*matrices, across, *_matrix(zero_points), width, problem.scale_ub),
        *(rule.lowest, rule.highest, rule.least_amax, rule.least_scale),
        FRACTION_BITS=format.element.fraction_bits,
        POWER_OF_TWO=rule.power_of_two,
        SPAN_ZERO=rule.span_zero and zero_points is not None,
        ROWS_SHARE=height > 1,
        TRUNCATES=rule.truncates,
        **tile,
    )


def find_tensor_scale(scale: Tensor, x: Tensor, rule: ScaleRule) -> None:
    programs, across = _grid(x, _AMAX)
    amax = x.new_zeros(1, dtype=torch.int32)
    launch(kernels.tensor_amax, programs, x, *x.stride(), *x.shape, across, amax, **_AMAX)
    arguments = amax, scale, rule.highest, rule.least_amax, rule.least_scale
    launch(kernels.tensor_scale, 1, *arguments, POWER_OF_TWO=rule.power_of_two, num_warps=1)


def _matrix(matrix: Tensor | None) -> tuple[Any, ...]:
    """A matrix and its two strides. A vector is one column, whose second stride is never taken."""
    return (None, 0, 0) if matrix is None else (matrix, *matrix.stride(), 0)[:3]


def _grid(x: Tensor, tile: dict[str, int]) -> tuple[int, int]:
    """How many programs cover `x` with one load each, and how many of them lie side by side."""
    across = ceil_div(x.shape[1], tile["COLUMNS"])
    return ceil_div(x.shape[0], tile["ROWS"]) * across, across
