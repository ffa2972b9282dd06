"""Sorts the router's choices by expert. Choice j of token t has the index t * topk + j."""

import torch
from torch import Tensor

from qgemm._core import trace
from qgemm._core.problems import Route


def route(problem: Route) -> None:
    first, second, starts, ends, (first_n, n, k), swap, sort = problem
    if sort is not None:
        _sort(*sort)
    trace.kernel("torch ops: fill each column")
    for sizes, columns, inner in ((first, first_n, k), (second, k, n)):
        sizes[:, int(swap)] = ends if starts is None else ends - starts
        sizes[:, int(not swap)], sizes[:, 2] = columns, inner


def local_experts(topk_ids: Tensor, expert_map: Tensor | None, count: int) -> Tensor:
    """Each choice's local expert, or `count` if it names none."""
    ids = topk_ids.flatten().long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[ids * known].long(), -1)
    return torch.where((ids >= 0) & (ids < count), ids, count)


def sorted_choices(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The choices that have an expert, in a stable order, and where each expert's end."""
    trace.kernel("torch ops: a stable sort of the choices")
    ends = experts.bincount(minlength=count + 1)[:count].cumsum(0)
    return experts.argsort(stable=True)[: int(ends[-1])], ends


def _sort(
    offsets: Tensor, tokens: Tensor, rows: Tensor, ids: Tensor, topk: int, experts: Tensor | None
) -> None:
    count = len(offsets) - 1
    choices, ends = sorted_choices(local_experts(ids, None, count), count)
    offsets[0], offsets[1:] = 0, ends
    tokens[: len(choices)] = choices // topk
    tokens[len(choices) :] = -1
    if experts is not None:
        experts[: len(choices)] = ids[choices]
    rows.fill_(len(ids))
    rows[choices] = torch.arange(len(choices), dtype=rows.dtype, device=rows.device)
