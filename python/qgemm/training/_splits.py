"""`group_split`, in the forms that callers hold it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qgemm._core import checks, limits

Split = Tensor | Sequence[int]


def group_ends(group_split: Split, group_list_type: int, tokens: int) -> Tensor:
    """The row before which each group ends, on the device of `group_split`, or else the CPU."""
    checks.one_of("group_list_type", group_list_type, (0, 1))
    if not isinstance(group_split, Tensor):
        _check_list(group_split, group_list_type, tokens)
        group_split = torch.tensor(group_split, dtype=torch.int64, device="cpu")
    checks.dtype("group_split", group_split, checks.INDICES)
    if group_split.dim() != 1 or not group_split.shape[0]:
        raise checks.bad_shape("group_split", group_split, "shape (G,), for one group or more")
    limits.experts("group_split", group_split.shape[0])
    return group_split.cumsum(0) if group_list_type else group_split.clone()


def on_device_of(tensor: Tensor, ends: Tensor) -> Tensor:
    # Pageable memory is staged before the call returns, so the copy need not wait for the device.
    return ends.to(tensor.device, non_blocking=ends.is_cpu)


def groups_of_rows(ends: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each row's group, which is G after the last one, and `ends` as the kernels clamp them."""
    ends = ends.long().clamp(0, tokens).cummax(0).values
    return torch.searchsorted(ends, torch.arange(tokens, device=ends.device), right=True), ends


def check_count(ends: Tensor, count: int, owner: str) -> None:
    if ends.shape[0] != count:
        raise ValueError(
            f"group_split has {ends.shape[0]} groups. It must have {count}, as {owner}."
        )


def _is_integer(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_floating_point()
    # torch.compile can tell that a size which varies is an int, but not what attributes it has.
    return isinstance(value, int) or hasattr(value, "__index__")


def _check_list(values: object, are_counts: int, tokens: int) -> None:
    if not isinstance(values, list | tuple) or not all(map(_is_integer, values)):
        raise ValueError(f"group_split is {values!r}. It must be a tensor or a list of integers.")
    start = 0
    for group, value in enumerate(values):
        end = start + value if are_counts else value
        if not start <= end <= tokens:
            least, most = (0, tokens - start) if are_counts else (start, tokens)
            raise ValueError(
                f"group_split[{group}] is {value}. It must be from {least} to {most}, since that "
                f"group starts at row {start} of {tokens}."
            )
        start = end
