"""The router, by stable sorts, which put a NaN first and equal keys in the order of their ids."""

import torch
from torch import Tensor

from qgemm._backends.reference.gemm import gemm
from qgemm._backends.reference.prologues import wide
from qgemm._core import trace
from qgemm._core.formats import SMALLEST_NORMAL
from qgemm._core.operand import Operand
from qgemm._core.problems import Gemm, Router


def router(problem: Router) -> None:
    x, weight, score_bias = problem.x, problem.weight, problem.score_bias
    logits = x.float()
    if weight is not None:
        logits = x.new_empty(len(x), len(weight), dtype=torch.float32)
        gemm(Gemm(logits, Operand.plain(x), Operand.plain(weight)))
    trace.kernel("torch ops: the scores, and a stable sort")
    if problem.logit_bias is not None:
        logits = logits + problem.logit_bias
    scores = wide(logits).softmax(1) if problem.scoring == "softmax" else wide(logits).sigmoid()
    keys = logits if score_bias is None else scores.float() + score_bias

    grouped = keys.unflatten(1, (problem.groups, -1))
    best = grouped.sort(descending=True).values[..., : 1 if score_bias is None else 2].sum(2)
    chosen_groups = _first(best, problem.topk_groups).sort().values
    size = grouped.shape[2]
    allowed = (chosen_groups[..., None] * size + torch.arange(size, device=x.device)).flatten(1)
    ids = allowed.gather(1, _first(keys.gather(1, allowed), problem.ids.shape[1]))
    weights = scores.gather(1, ids)
    if problem.renormalize:
        weights /= weights.sum(1, keepdim=True).clamp(min=SMALLEST_NORMAL)
    problem.ids.copy_(ids)
    problem.weights.copy_(weights * problem.scale)


def _first(keys: Tensor, count: int) -> Tensor:
    return keys.argsort(dim=1, descending=True, stable=True)[:, :count]
