"""FP8 and INT8 quantizers with float32 scales."""

import math

from qgemm._backends.hopper import fused, layouts, native
from qgemm._core.formats import E4M3, E5M2, INT8, ScaleRule
from qgemm._core.problems import Kernel, Quantize

_SATURATE = ScaleRule(-math.inf, math.inf)  # the conversion itself stops at the format's limits


def _unsupported(problem: Quantize) -> str | None:
    format = problem.rows.format
    if problem.prologue is not None:
        return fused.unsupported(problem)
    if problem.x.dim() != 2 or format.is_mx or format.element not in (E4M3, E5M2, INT8):
        return "the native quantizers take one matrix to FP8 or INT8, with float32 scales"
    return None


def _run(problem: Quantize) -> None:
    if problem.prologue is not None:
        fused.run(problem)
        return
    x, (format, codes, scales, k, zero_points, *_), rule = problem[:3]
    name, tile = "quantize_tiles", format.block or (1, k)
    if format.granularity == "tensor":
        name, tile = "quantize_tensor", (x.shape[0], k)
    if problem.static:
        name, rule = "quantize_static", _SATURATE
    target, x = layouts.writable(codes), layouts.readable(x)
    native.launch(name, target, scales, zero_points, x, problem.scale_ub, *tile, *rule)
    if target is not codes:
        codes.copy_(target)


QUANTIZE = Kernel(_run, _unsupported)
