"""Weight gradients with a scale for each 128 tokens, and the quantizer of their operands."""

import torch
from torch import Tensor

from qgemm._backends.hopper import layouts, native
from qgemm._core.formats import BLOCK, E4M3, ROW_BLOCK, Format
from qgemm._core.groups import GroupLayout
from qgemm._core.problems import Gemm, Kernel, Quantize
from qgemm._core.sizes import ALIGNMENT, ceil_div
from qgemm._core.sources import Gate, Gather

_PACKET = 8  # 16-bit values in 16 bytes
_WIDEST = 2**30  # TMA counts the bytes of a row of results in an int


def _obstacle(groups: GroupLayout, *formats: Format) -> str | None:
    if any(each.element is not E4M3 or each.block != ROW_BLOCK for each in formats):
        return "the native kernels for a weight's gradient take only E4M3 in blocks of 1 x 128"
    if groups.offsets is not None and len(groups.offsets) > native.limit("groups"):
        return f"the native kernels take at most {native.limit('groups')} groups"
    return None


def _has_packets(stack: Tensor) -> bool:
    """Whether each row is whole packets, and starts on one."""
    (count, _, length), (stride, pitch, step) = stack.shape, stack.stride()
    ragged = (length | pitch | (stride if count > 1 else 0)) % _PACKET
    return step == 1 and not ragged and not stack.data_ptr() % ALIGNMENT


def _unsupported(problem: Gemm) -> str | None:
    out, a, b, _, groups, _ = problem
    count, m, n = out.shape
    in_order = out.stride(1) >= n and (count == 1 or out.stride(0) >= m * out.stride(1))
    if m % 4 or n >= _WIDEST or not (in_order and _has_packets(out)):
        return "the rows of the gradient, or of its operands' scales, do not start on 16 bytes"
    if groups.offsets is None:
        processors = torch.cuda.get_device_properties(out.device).multi_processor_count
        if 2 * ceil_div(m, BLOCK) * ceil_div(n, BLOCK) < processors:
            return "the native kernel does not split the tokens among SMs that would be idle"
    return _obstacle(groups, a.format, b.format)


def _by_block(scales: Tensor | None) -> Tensor:
    assert scales is not None
    rows = scales.t().contiguous()
    return rows.clone() if rows.data_ptr() % ALIGNMENT else rows


def _run(problem: Gemm) -> None:
    out, a, b, epilogue, groups, _ = problem
    native.launch(
        "wgrad",
        *(out, layouts.for_tma(a.data), layouts.for_tma(b.data)),
        *(_by_block(a.scales), _by_block(b.scales)),
        *(groups.offsets, a.k, epilogue.residual is not None),
    )


def _quantize_unsupported(problem: Quantize) -> str | None:
    x, columns = problem.x, problem.columns
    assert columns is not None
    if len(x) > 1 or x.itemsize != 2 or isinstance(problem.source, Gate):
        return "the native quantizer of both axes takes one matrix of 16-bit values, and no gate"
    if not _has_packets(x) or columns.data.shape[-1] % _PACKET:
        return f"the native quantizer of both axes takes rows and columns in runs of {_PACKET}"
    return _obstacle(problem.groups, problem.rows.format)


def _quantize(problem: Quantize) -> None:
    rows, columns, rule = problem.rows, problem.columns, problem.rule
    assert columns is not None
    assert rows.scales is not None
    assert columns.scales is not None
    native.launch(
        "quantize_both",
        *(rows.data[0], rows.scales[0], columns.data[0], columns.scales[0], problem.x[0]),
        problem.groups.offsets,
        problem.source.picks if isinstance(problem.source, Gather) else None,
        *(rule.highest, rule.least_amax, rule.least_scale, rule.power_of_two),
    )


GEMM = Kernel(_run, _unsupported)
QUANTIZE = Kernel(_quantize, _quantize_unsupported)
