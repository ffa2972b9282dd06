"""Tensors that an op writes: that it is safe to, and how to write them as matrices."""

import contextlib
from collections.abc import Iterator

from torch import Tensor


def check_writable(outputs: dict[str, Tensor | None], **inputs: Tensor | None) -> None:
    """Refuse an output that overlaps itself, an input or another output."""
    others = {name: t for name, t in inputs.items() if t is not None and t.numel()}
    for name, output in outputs.items():
        if output is None or not output.numel():
            continue
        if _overlaps_itself(output):
            raise ValueError(
                f"{name} overlaps itself: it has shape {tuple(output.shape)} and strides "
                f"{output.stride()}. Each element that is written must have its own memory."
            )
        for other_name, other in others.items():
            if _may_overlap(output, other):
                raise ValueError(
                    f"{name} overlaps {other_name}. An output must not share memory with "
                    "another argument."
                )
        others[name] = output


@contextlib.contextmanager
def as_matrix(output: Tensor, columns: int) -> Iterator[Tensor]:
    """`output` as a matrix to write to: a view, or else a copy that is written back."""
    if output.dim() == 2 and output.shape[1] == columns:
        yield output
        return
    matrix = output.reshape(output.numel() // max(columns, 1), columns)
    yield matrix
    if matrix.data_ptr() != output.data_ptr():
        output.copy_(matrix.view(output.shape))


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride in bytes and the size of each axis that has more than one element."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return [(stride * tensor.itemsize, size) for stride, size in pairs if size > 1]


def _reach(tensor: Tensor, pitch: int | None = None) -> int:
    """The bytes from the first element to the last, but for axes that step by whole pitches."""
    if pitch is None and tensor.is_contiguous():
        return tensor.nbytes
    axes = (axis for axis in _axes(tensor) if pitch is None or axis[0] % pitch)
    return tensor.itemsize + sum(stride * (size - 1) for stride, size in axes)


def _overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = tensor.itemsize
    for stride, size in sorted(_axes(tensor)):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _may_overlap(first: Tensor, second: Tensor) -> bool:
    gap = second.data_ptr() - first.data_ptr()
    if gap >= _reach(first) or -gap >= _reach(second):
        return False
    # Column slices of one buffer interleave, but stay apart modulo the pitch of its rows.
    pitches = {stride for stride, _ in _axes(first) + _axes(second) if stride}
    return not any(
        _reach(first, pitch) <= gap % pitch <= pitch - _reach(second, pitch) for pitch in pitches
    )
