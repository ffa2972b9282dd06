"""Every quantizer, as its format's own reference, a strip at a time."""

import itertools

import torch
from torch import Tensor

from qgemm._backends.reference import groups, prologues
from qgemm._core import trace
from qgemm._core.groups import HADAMARD, HADAMARD_SIGNS, block_length
from qgemm._core.operand import Operand
from qgemm._core.problems import Quantize
from qgemm._core.sizes import ceil_div, strips


def quantize(problem: Quantize) -> None:
    x, rows, columns = problem.x, problem.rows, problem.columns
    trace.kernel("torch ops: each scale, then divide and round")
    if problem.source is not None:
        tokens = rows.data.shape[1]
        in_groups = (
            torch.arange(tokens, device=x.device) < groups.spans(problem.groups, tokens)[-1].stop
        )
        x = problem.source.values(x[0], in_groups[:, None])[None]
        problem = problem._replace(x=x)
    if problem.prologue is not None:
        for each in strips(len(x), 2 * x.shape[1]):
            values, strip = prologues.values(problem.prologue, x, each), rows.rows(each)
            strip.data.copy_(values) if rows.scales is None else _write(values, strip, problem)
        return
    if rows.format.granularity == "tensor" and not problem.static:
        matrix = x.flatten(0, -2)
        # Under autocast, `stack` refuses the other 16-bit dtype.
        amax = torch.stack([matrix[each].abs().amax().float() for each in strips(*matrix.shape)])
        for target in (rows, columns):
            if target is not None and target.scales is not None:
                target.scales.copy_(problem.rule.symmetric(amax.amax()))
    if problem.groups.offsets is not None:
        _in_groups(problem)
        return
    _write(x, rows, problem)
    if columns is not None:
        _write(x.mT, columns, problem)


def _write(x: Tensor, target: Operand, problem: Quantize) -> None:
    format, (m, k), height = target.format, x.shape[-2:], target.format.block_rows
    scales, zero_points = target.grid(target.scales), target.grid(target.zero_points)
    assert scales is not None
    matrices = [strips(len(x), m * k)] if x.dim() == 3 else []
    for *stack, rows in itertools.product(*matrices, strips(m, k, height)):
        values = x[(*stack, rows)].float()
        if target.global_scale is not None:
            values = values / target.global_scale[(*stack, rows, None)]
        blocks = (*stack, slice(rows.start // height, ceil_div(rows.stop, height)))
        if format.granularity == "tensor":
            blocks = ()
        elif not problem.static:
            found = format.find_scales(values, problem.rule, problem.round_up, problem.scale_ub)
            scales[blocks] = found[0]
            if zero_points is not None and found[1] is not None:
                zero_points[blocks] = found[1]
        grids = scales[blocks], None if zero_points is None else zero_points[blocks]
        by_reciprocal = problem.static or format.by_reciprocal
        target.data[(*stack, rows)] = format.encode(values, *grids, problem.rule, by_reciprocal)


def _in_groups(problem: Quantize) -> None:
    assert problem.columns is not None
    x, columns = problem.x[0], problem.columns.matrix(0)
    spans = groups.spans(problem.groups, len(x))
    length = block_length(columns.format)
    places = [groups.padded(span, group, length) for group, span in enumerate(spans)]
    padded = x.new_zeros(x.shape[1], columns.k, dtype=torch.float32)
    for span, place in zip(spans, places, strict=True):
        padded[:, place][:, : span.stop - span.start] = x[span].t()
    x = x.clone()
    x[spans[-1].stop :] = 0
    _write(x, problem.rows.matrix(0), problem)

    if columns.format.granularity != "row":
        _write(_hadamard(padded) if problem.hadamard else padded, columns, problem)
        return
    assert columns.scales is not None
    columns.data.zero_()
    columns.scales.fill_(problem.rule.least_scale)
    for group, place in enumerate(places):
        if place.start != place.stop:
            target = columns._replace(data=columns.data[:, place], scales=columns.scales[:, group])
            _write(padded[:, place], target, problem)


def _hadamard(rows: Tensor) -> Tensor:
    """Four rounds of sums and differences, in the order that the kernels take them."""
    signs = [-0.25 if HADAMARD_SIGNS >> token & 1 else 0.25 for token in range(HADAMARD)]
    runs = rows.view(-1, HADAMARD) * rows.new_tensor(signs)
    for _ in range(4):
        even, odd = runs[:, ::2], runs[:, 1::2]
        runs = torch.cat((even + odd, even - odd), 1)
    return runs.view(rows.shape)
