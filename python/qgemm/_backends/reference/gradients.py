"""The grouped products of training, as a dense product for each group, read on the host."""

import itertools

from torch import Tensor

from qgemm._backends.encodings import Operand
from qgemm._backends.protocol import ceil_div
from qgemm._backends.reference.products import matmul
from qgemm._backends.token_blocks import block_length


def token_spans(ends: Tensor, tokens: int, length: int) -> list[tuple[slice, slice]]:
    """Each group's tokens, and the places of its `token_blocks` of `length`."""
    spans = []
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if not start <= end <= tokens:
            raise ValueError(
                f"group_split ends group {group} before row {end}. That must be from {start}, "
                f"where the group starts, to {tokens}, the count of rows."
            )
        first = (start // length + group) * length
        spans.append(
            (slice(start, end), slice(first, first + ceil_div(end - start, length) * length))
        )
    return spans


def grouped_matmul(
    out: Tensor, a: Operand, b: Operand, k: int, ends: Tensor, bias: Tensor | None
) -> None:
    spans, n = token_spans(ends, len(out), 1), out.shape[1]
    for group, (rows, _) in enumerate(spans):
        weight = _lines(b, group if b.data.dim() == 3 else slice(group * n, (group + 1) * n))
        matmul(out[rows], _lines(a, rows), weight, k, None if bias is None else bias[group], False)
    out[spans[-1][0].stop :] = 0


def grouped_gradient(
    out: Tensor, a: Operand, b: Operand, tokens: int, ends: Tensor | None, accumulate: bool
) -> None:
    if ends is None:
        matmul(out[0], a, b, tokens, None, accumulate)
        return
    for group, (given, placed) in enumerate(token_spans(ends, tokens, block_length(a.scaling))):
        places = given if a.scales is None else placed
        if size := places.stop - places.start:
            sides = _stretch(a, group, places), _stretch(b, group, places)
            matmul(out[group], *sides, size, None, accumulate)
        elif not accumulate:
            out[group] = 0


def _lines(side: Operand, lines: slice | int) -> Operand:
    scales = None if side.scales is None else side.scales[lines]
    return side._replace(data=side.data[lines], scales=scales)


def _stretch(side: Operand, group: int, places: slice) -> Operand:
    def part(tensor: Tensor, covered: int) -> Tensor:
        return tensor[:, places.start // covered : places.stop // covered]

    side = side._replace(data=part(side.data, 2 if side.element == "e2m1" else 1))
    if side.scales is None:
        return side
    if side.scaling == "line":
        return side._replace(scales=side.scales[:, group, None])
    return side._replace(scales=part(side.scales, block_length(side.scaling)))
