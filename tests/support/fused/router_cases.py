"""A case, as cases.py describes them, for `fused_router`. N is about the count of experts."""

import itertools
from dataclasses import dataclass

import torch

import qgemm
from tests.support import oracles
from tests.support.cases import Case
from tests.support.operands import BF16, FP32

# An exponential's error grows with its argument, and a weight has two of those and two sums.
_ERROR = 2.0**-17


@dataclass(frozen=True)
class Router(Case):
    """Logits are small multiples of 1/64, so they are exact, and many are equal."""

    topk: int = 4
    scoring: str = "softmax"
    x: torch.dtype = BF16
    weight: torch.dtype | None = BF16  # None: x holds the logits
    logit_bias: torch.dtype | None = None
    score_bias: torch.dtype | None = None
    groups: int = 1
    topk_groups: int = 1
    renormalize: bool = True
    scale: float = 1.0

    tokens = "x"
    writes = ()

    def arguments(self, m, n, k, draw):
        n = self.groups * max(n // self.groups, -(-self.topk // self.topk_groups))
        arguments = {"x": (draw.integers(-128, 128, m, n) / 32).to(self.x)}
        if self.weight:
            arguments["x"] = (draw.integers(-2, 2, m, k) / 8).to(self.x)
            arguments["weight"] = (draw.integers(-2, 2, n, k) / 8).to(self.weight)
        if self.logit_bias:
            arguments["logit_bias"] = (draw.integers(-8, 8, n) / 8).to(self.logit_bias)
        if self.score_bias:
            arguments["score_bias"] = (draw.normal(n) / 16).to(self.score_bias)
        return arguments

    def call(self, x, weight=None, **biases):
        groups = {"groups": self.groups, "topk_groups": self.topk_groups}
        options = {"scoring": self.scoring, "renormalize": self.renormalize, "scale": self.scale}
        return qgemm.fused_router(x, weight, self.topk, **biases, **groups, **options)

    def check(self, arguments, results):
        given = {name: tensor.cpu().double() for name, tensor in arguments.items()}
        weights, ids = (tensor.cpu() for tensor in results)
        logits = given["x"] @ given["weight"].T if self.weight else given["x"]
        logits = logits + given.get("logit_bias", 0)
        scores = logits.softmax(1) if self.scoring == "softmax" else logits.sigmoid()
        keys = scores + given["score_bias"] if self.score_bias else logits
        assert (weights.dtype, ids.dtype, ids.shape) == (FP32, torch.int32, (len(keys), self.topk))
        for token, (row, chosen) in enumerate(zip(keys.tolist(), ids.tolist(), strict=True)):
            expected, margin = self._choose(row)
            # Rounding may decide between two biased scores.
            assert chosen == expected or (self.score_bias and margin < _ERROR), f"token {token}"
            assert len(set(chosen)) == self.topk
        expected = scores.gather(1, ids.long())
        expected *= self.scale / (expected.sum(1, keepdim=True) if self.renormalize else 1)
        oracles.assert_rounded_once(weights, expected, _ERROR * expected.abs())

    def _choose(self, keys):
        """The experts, and the least difference that decided anything."""
        size, counted = len(keys) // self.groups, 2 if self.score_bias else 1
        members = [range(start, start + size) for start in range(0, len(keys), size)]
        worth = [sum(sorted(keys[e] for e in each)[-counted:]) for each in members]
        groups, first_margin = _best(range(self.groups), worth, self.topk_groups)
        experts, margin = _best([e for g in groups for e in members[g]], keys, self.topk)
        return experts, min(first_margin, margin)


def _best(candidates, keys, count):
    order = sorted(candidates, key=lambda each: (-keys[each], each))[: count + 1]
    gaps = [keys[a] - keys[b] for a, b in itertools.pairwise(order)]
    return order[:count], min(gaps, default=1)


ROUTER = Router("router", 8, "sigmoid", score_bias=FP32, groups=8, topk_groups=4, scale=2.5)
