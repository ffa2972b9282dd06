"""Sorts the router's choices by expert. Choice j of token t has the index t * topk + j."""

import torch
from torch import Tensor

from qgemm import _trace


def local_experts(topk_ids: Tensor, expert_map: Tensor | None, count: int) -> Tensor:
    """Each choice's local expert, or `count` if it names none."""
    ids = topk_ids.flatten().long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[ids * known].long(), -1)
    return torch.where((ids >= 0) & (ids < count), ids, count)


def sorted_choices(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The choices that have an expert, in a stable order, and where each expert's end."""
    _trace.kernel("torch ops: a stable sort of the choices")
    ends = experts.bincount(minlength=count + 1)[:count].cumsum(0)
    return experts.argsort(stable=True)[: int(ends[-1])], ends
