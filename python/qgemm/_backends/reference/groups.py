"""Reads a `GroupLayout` on the host, and refuses one that does not fit its tensors."""

import itertools

from torch import Tensor

from qgemm._core.groups import GroupLayout
from qgemm._core.sizes import ceil_div


def spans(layout: GroupLayout, total: int) -> list[slice]:
    """Each group's share of `total` rows, given where each ends."""
    assert layout.offsets is not None
    found = [slice(*pair) for pair in itertools.pairwise([0, *layout.offsets.tolist()])]
    for group, span in enumerate(found):
        if not span.start <= span.stop <= total:
            raise ValueError(
                f"{layout.blame.format(group=group, end=span.stop)}. It must be from {span.start}, "
                f"where that group starts, to {total}, the count of rows."
            )
    return found


def counts(layout: GroupLayout, most: int) -> list[int]:
    assert layout.counts is not None
    found = layout.counts.tolist()
    for group, count in enumerate(found):
        if not 0 <= count <= most:
            raise ValueError(
                f"counts[{group}] is {count}. It must be from 0 to {most}, the rows of each matrix."
            )
    return found


def sized_spans(starts: Tensor, problem_sizes: Tensor, m: int, n: int) -> list[slice]:
    sizes = (problem_sizes[:, :2].sum(1) - n).tolist()
    found = [slice(start, start + size) for start, size in zip(starts.tolist(), sizes, strict=True)]
    for group, span in enumerate(found):
        if sizes[group] and not 0 <= span.start < span.stop <= m:
            raise ValueError(
                f"expert_offsets[{group}] is {span.start}, and problem_sizes gives that group "
                f"{sizes[group]} rows. They must lie within the {m} rows of a_tensors."
            )
    return found


def strided(
    tensor: Tensor, first: int, rows: int, stride: int, name: str, written: bool = False
) -> Tensor:
    """Rows of a contiguous tensor, `stride` elements apart, from where its row `first` starts."""
    columns = tensor.shape[-1]
    rest = tensor.view(-1)[first * columns :]
    if rows == 1 or not columns:
        stride = columns
    least, most = columns if written else 0, (len(rest) - columns) // max(rows - 1, 1)
    if rows > 1 and not least <= stride <= most:
        raise ValueError(
            f"{name} is {stride}. For that group's {rows} rows of {columns} to fit in their tensor "
            f"it must be from {least} to {most}."
        )
    return rest.as_strided((rows, columns), (stride, 1))


def padded(span: slice, group: int, length: int) -> slice:
    """Where a group along K lies once it is padded to blocks of `length`."""
    first = (span.start // length + group) * length
    return slice(first, first + ceil_div(span.stop - span.start, length) * length)
