"""`fused_router`: each token's experts and their weights, as `fused_moe` takes them."""

import math
from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks, limits
from qgemm._core.problems import SCORINGS, Router
from qgemm._ops import arguments
from qgemm._ops.library import op


def fused_router(
    x: Tensor,
    weight: Tensor | None,
    topk: int,
    *,
    scoring: str = "softmax",
    logit_bias: Tensor | None = None,
    score_bias: Tensor | None = None,
    groups: int = 1,
    topk_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each token's float32 `topk_weights` and int32 `topk_ids`, [..., topk], best first.

    Args:
        x: bfloat16, float16 or float32 activations, [..., H].
        weight: [E, H], of any of those dtypes. None says that `x` already holds the logits.
        topk: How many experts a token gets. Of equal ones, the lowest id comes first.
        scoring: "softmax" or "sigmoid": what makes scores of the float32 logits.
        logit_bias: [E], added to the logits.
        score_bias: [E], added to the scores that experts are chosen by, but not to their weights.
        groups: How many equal groups the experts are in.
        topk_groups: How many of those a token may choose from. A group counts as its best score,
            or with `score_bias` as the sum of its best two.
        renormalize: Divide the chosen scores by their sum.
        scale: What the weights are then multiplied by.
    """
    checks.one_of("scoring", scoring, SCORINGS)
    choice = groups, topk_groups, renormalize, scale
    return _FUSED_ROUTER(x, weight, topk, scoring, logit_bias, score_bias, *choice)


def _empty_choices(x: Tensor, weight: Tensor | None, topk: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], max(topk, 0))
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int32)


@op(
    "_fused_router(Tensor x, Tensor? weight, int topk, str scoring, Tensor? logit_bias, "
    "Tensor? score_bias, int groups, int topk_groups, bool renormalize, float scale) "
    "-> (Tensor, Tensor)",
    fake=_empty_choices,
    starts_in_cpp=True,
)
def _fused_router(x: Tensor, weight: Tensor | None, topk: int, *inputs: Any) -> tuple[Tensor, ...]:
    scoring, logit_bias, score_bias, groups, topk_groups, _, scale = inputs
    m, k = arguments.tokens("x", x)
    count = k if weight is None else _checked_experts(weight, x)
    limits.experts("x" if weight is None else "weight", count)
    limits.result("x", m, "weight", count)
    checks.one_of("scoring", scoring, SCORINGS)
    for name, bias in (("logit_bias", logit_bias), ("score_bias", score_bias)):
        if bias is not None:
            checks.dtype(name, bias, checks.FLOATS)
            if bias.shape != (count,):
                raise checks.bad_shape(name, bias, f"shape ({count},): one for each expert")
    if groups < 1 or count % groups:
        raise ValueError(f"groups is {groups}. It must divide the {count} experts.")
    _check_count("topk_groups", topk_groups, groups, "groups")
    _check_count("topk", topk, count // groups * topk_groups, "experts that a token may choose")
    if not math.isfinite(scale):
        raise ValueError(f"scale is {scale}. It must be finite.")

    dispatcher, results = _backends.select("fused_router", x.device), _empty_choices(x, None, topk)
    if m:
        weights, ids = (each.view(m, topk) for each in results)
        if weight is not None and not k:  # every logit is 0
            x, weight = x.new_zeros(m, count), None
        dispatcher.run(Router(weights, ids, x.reshape(m, -1), weight, *inputs))
    return results


def _checked_experts(weight: Tensor, x: Tensor) -> int:
    checks.dtype("weight", weight, checks.FLOATS)
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise checks.bad_shape("weight", weight, f"shape (E, {x.shape[-1]})", x=x)
    return limits.matrix("weight", weight.shape)[0]


def _check_count(name: str, value: int, most: int, things: str) -> None:
    if not 1 <= value <= most:
        raise ValueError(f"{name} is {value}. It must be from 1 to {most}, the number of {things}.")


_FUSED_ROUTER = torch.ops.qgemm._fused_router.default
