"""Tensors that an op writes: that it is safe to, and how to write them as matrices."""

from torch import Tensor


def check_writable(outputs: dict[str, Tensor | None], **inputs: Tensor | None) -> None:
    """Refuse an output that overlaps itself, an input or another output."""
    for name, output in outputs.items():
        if output is None or not output.numel():
            continue
        if _overlaps_itself(output):
            raise ValueError(
                f"{name} overlaps itself: it has shape {tuple(output.shape)} and strides "
                f"{output.stride()}. Each element that is written must have its own memory."
            )
        start, reach = output.data_ptr(), _reach(output)
        for other_name, other in inputs.items():
            if other is None or (gap := other.data_ptr() - start) >= reach:
                continue
            if -gap < _reach(other) and other.numel() and not _interleave(output, other, gap):
                raise ValueError(
                    f"{name} overlaps {other_name}. An output must not share memory with "
                    "another argument."
                )
        inputs[name] = output


def check_many_writable(outputs: dict[str, Tensor], inputs: dict[str, Tensor | None]) -> None:
    """`check_writable`, which compares every pair, on each run of tensors whose bytes may meet."""
    given = {name: each for name, each in (inputs | outputs).items() if each is not None}
    runs: list[list[str]] = []
    end = 0
    for start, name in sorted((each.data_ptr(), name) for name, each in given.items()):
        if start >= end:
            runs.append([])
        runs[-1].append(name)
        end = max(end, start + _reach(given[name]))
    for run in runs:
        if written := {name: given[name] for name in run if name in outputs}:
            check_writable({**written}, **{key: given[key] for key in run if key not in written})


def is_same(first: Tensor, second: Tensor) -> bool:
    """Whether they are one tensor, element for element."""
    alike = first.dtype == second.dtype and first.shape == second.shape
    return alike and first.data_ptr() == second.data_ptr() and _axes(first) == _axes(second)


def as_matrix(output: Tensor, columns: int) -> Tensor:
    """`output` as a matrix to write to: a view, or else a copy that needs `write_back`."""
    if output.dim() == 2 and output.shape[1] == columns:
        return output
    return output.reshape(output.numel() // max(columns, 1), columns)


def write_back(output: Tensor, matrix: Tensor) -> None:
    if matrix is not output and matrix.data_ptr() != output.data_ptr():
        output.copy_(matrix.view(output.shape))


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride in bytes and the size of each axis that has more than one element."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return [(stride * tensor.itemsize, size) for stride, size in pairs if size > 1]


def _reach(tensor: Tensor, pitch: int | None = None) -> int:
    """The bytes from the first element to the last, but for axes that step by whole pitches."""
    if pitch is None and tensor.is_contiguous():
        return tensor.nbytes
    size, steps = tensor.itemsize, 1
    for stride, length in zip(tensor.stride(), tensor.shape, strict=True):
        if pitch is None or stride * size % pitch:
            steps += stride * (length - 1)
    return steps * size


def _overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = tensor.itemsize
    for stride, size in sorted(_axes(tensor)):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _interleave(first: Tensor, second: Tensor, gap: int) -> bool:
    """Column slices of one buffer stay apart modulo the pitch of its rows."""
    pitches = {stride for stride, _ in _axes(first) + _axes(second) if stride}
    return any(
        _reach(first, pitch) <= gap % pitch <= pitch - _reach(second, pitch) for pitch in pitches
    )
