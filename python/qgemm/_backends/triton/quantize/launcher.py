"""Hands a matrix to the fused or the row-wise quantizers, and the rest to the dual one."""

import functools

from qgemm._backends.triton import formats
from qgemm._backends.triton.quantize import dual, fused, rowwise
from qgemm._core.formats import BLOCK, INT8, Format
from qgemm._core.problems import Quantize


@functools.cache
def _is_rowwise(format: Format) -> bool:
    return format.element in (*formats.FP8, INT8) and format.scale_element is formats.FLOAT32


def quantize(problem: Quantize) -> None:
    by_rows = problem.x.dim() == 2 and _is_rowwise(problem.rows.format)
    (fused if problem.prologue else rowwise if by_rows else dual).run(problem)


def unsupported(problem: Quantize) -> str | None:
    format = problem.rows.format
    if problem.prologue is not None:
        return None
    if problem.x.dim() == 2 and _is_rowwise(format):
        takes = problem.static or format.block is None or format.block[0] in (1, BLOCK)
    else:
        takes = dual.takes(problem)
    return None if takes else f"Triton has no quantizer for {format.name} in this layout"
