"""The router: a GEMM for the logits, and then a program for each token's choices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.triton.gemm.launcher import gemm
from qgemm._backends.triton.runtime.launch import launch, power_of_two
from qgemm._core.epilogue import Epilogue
from qgemm._core.operand import Operand
from qgemm._core.problems import Gemm, Router

_MOST_EXPERTS = 4096  # that a program holds
_WARP_EXPERTS = 512


def unsupported(problem: Router) -> str | None:
    return (
        f"Triton routes to at most {_MOST_EXPERTS} experts"
        if problem.experts > _MOST_EXPERTS
        else None
    )


def run(problem: Router) -> None:
    weights, ids, x, weight = problem[:4]
    logits = x if weight is None else _logits(x, weight)
    size, topk = problem.experts // problem.groups, ids.shape[1]
    tile = power_of_two(problem.groups), power_of_two(size)
    biases = (problem.logit_bias, problem.score_bias)
    launch(
        choose_experts,
        len(x),
        *(logits, *logits.stride(), weights, ids),
        *(each for bias in biases for each in (bias, 0 if bias is None else bias.stride(0))),
        *(problem.groups, size, problem.topk_groups, topk, problem.scale),
        SOFTMAX=problem.scoring == "softmax",
        RENORMALIZE=problem.renormalize,
        GROUPS=tile[0],
        SIZE=tile[1],
        TOPK=power_of_two(topk),
        num_warps=min(max(tile[0] * tile[1] // _WARP_EXPERTS, 1), 8),
    )


def _logits(x: Tensor, weight: Tensor) -> Tensor:
    out, epilogue = x.new_empty(len(x), len(weight), dtype=torch.float32), Epilogue()
    if x.dtype != weight.dtype or x.dtype == torch.float32:  # only addmm's kernel takes float32
        x, weight, epilogue = x.float(), weight.float(), Epilogue(residual=out, beta=0.0)
    gemm(Gemm(out, Operand.plain(x), Operand.plain(weight), epilogue))
    return out


@triton.jit
def _sortable(x: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with every NaN highest and both zeros equal."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return tl.where(x != x, 0x7FFFFFFF, _flipped(bits))


@triton.jit
def _flipped(bits: tl.tensor) -> tl.tensor:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _value(key: tl.tensor) -> tl.tensor:
    return _flipped(key).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["groups", "size", "topk_groups", "topk", "first_program"])
def choose_experts(
    logits: tl.tensor,
    logits_down: tl.tensor,
    logits_right: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    logit_bias: tl.tensor,
    logit_bias_stride: tl.tensor,
    score_bias: tl.tensor,
    score_bias_stride: tl.tensor,
    groups: tl.tensor,
    size: tl.tensor,
    topk_groups: tl.tensor,
    topk: tl.tensor,
    scale: tl.tensor,
    first_program: tl.tensor,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TOPK: tl.constexpr,
) -> None:
    """The tile has a row for each group."""
    OUT: tl.constexpr = -0x7FFFFFFF  # the key of an expert that cannot be chosen
    LAST: tl.constexpr = GROUPS * SIZE
    token = (first_program + tl.program_id(0)).to(tl.int64)
    group, place = tl.arange(0, GROUPS)[:, None], tl.arange(0, SIZE)[None, :]
    expert, inside = group * size + place, (group < groups) & (place < size)
    at = expert.to(tl.int64)
    x = tl.load(logits + token * logits_down + at * logits_right, mask=inside).to(tl.float32)
    if logit_bias is not None:
        x += tl.load(logit_bias + at * logit_bias_stride, mask=inside).to(tl.float32)
    x = tl.where(inside, x, float("-inf"))
    if SOFTMAX:
        scores = tl.exp(x - _value(tl.max(_sortable(x))))
        scores = tl.div_rn(scores, tl.sum(tl.sum(scores, 1)))
    else:
        scores = tl.sigmoid(x)
    if score_bias is not None:
        x = scores + tl.load(score_bias + at * score_bias_stride, mask=inside).to(tl.float32)
    keys = tl.where(inside, _sortable(x), OUT)

    if GROUPS > 1:
        best = tl.max(keys, 1, keep_dims=True)
        if score_bias is not None and SIZE > 1:
            first = tl.min(tl.where(keys == best, place, LAST), 1, keep_dims=True)
            second = tl.max(tl.where(place == first, OUT, keys), 1, keep_dims=True)
            best = tl.where(group < groups, _sortable(_value(best) + _value(second)), OUT)
        for _ in range(topk_groups):
            best = tl.where(group == tl.min(tl.where(best == tl.max(best), group, LAST)), OUT, best)
        keys = tl.where(best == OUT, keys, OUT)

    ranks = tl.arange(0, TOPK)
    chosen_ids, chosen = tl.zeros((TOPK,), tl.int32), tl.zeros((TOPK,), tl.float32)
    for rank in range(topk):
        found = tl.min(tl.where(keys == tl.max(keys), expert, LAST))
        is_found = inside & (expert == found)
        keys = tl.where(is_found, OUT, keys)
        chosen_ids = tl.where(ranks == rank, found, chosen_ids)
        chosen = tl.where(ranks == rank, tl.sum(tl.where(is_found, scores, 0.0)), chosen)
    if RENORMALIZE:
        total = tl.sum(chosen)
        chosen = tl.div_rn(chosen, tl.where(total < 2.0**-126, 2.0**-126, total))
    tl.store(weights + token * topk + ranks, chosen * scale, mask=ranks < topk)
    tl.store(ids + token * topk + ranks, chosen_ids, mask=ranks < topk)
