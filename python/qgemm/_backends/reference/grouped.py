"""Grouped products, as a dense product for each group. They read the groups' sizes on the host."""

from torch import Tensor

from qgemm._backends.reference.products import block_scaled_mm, scaled_mm


def grouped_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor | None,
    b_scales: Tensor | None,
    ends: Tensor,
    bias: Tensor | None,
) -> None:
    edges = [0, *ends.tolist()]
    for group in range(len(b)):
        if not edges[group] <= edges[group + 1] <= len(a):
            raise ValueError(
                f"offsets[{group}] is {edges[group + 1]}. It must be from {edges[group]}, where "
                f"that group starts, to {len(a)}, the rows of a."
            )
    for group in range(len(b)):
        _multiply(out, a, b, a_scales, b_scales, bias, group, slice(*edges[group : group + 2]))
    out[edges[-1] :] = 0


def problems_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    starts: Tensor,
    problem_sizes: Tensor,
) -> None:
    sizes = problem_sizes[:, :2].sum(1) - out.shape[1]
    groups = list(enumerate(zip(starts.tolist(), sizes.tolist(), strict=True)))
    for group, (start, size) in groups:
        if size and not 0 <= start < start + size <= len(a):
            raise ValueError(
                f"expert_offsets[{group}] is {start}, and problem_sizes gives that group {size} "
                f"rows. They must lie within the {len(a)} rows of a_tensors."
            )
    for group, (start, size) in groups:
        _multiply(out, a, b, a_scales, b_scales, None, group, slice(start, start + size))


def _multiply(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor | None,
    b_scales: Tensor | None,
    bias: Tensor | None,
    group: int,
    rows: slice,
) -> None:
    if rows.start == rows.stop:
        return
    operands = (out[rows], a[rows], b[group])
    bias = None if bias is None else bias[group]
    if a_scales is None or b_scales is None:
        one = out.new_ones(1).float()
        scaled_mm(*operands, one, one, bias, None, None, None, True)
    elif a_scales.dim() == 1:
        scaled_mm(*operands, a_scales[rows], b_scales[group], bias, None, None, None, True)
    else:
        block_scaled_mm(*operands, a_scales[rows], b_scales[group], bias, None)
