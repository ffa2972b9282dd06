"""Seeded layers and inputs for the tests of `qgemm.training`."""

from typing import NamedTuple

import pytest
import torch

from qgemm import training
from tests.support.operands import BF16, Draw
from tests.training import training_oracles
from tests.training.training_oracles import RECIPES

each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
PLAIN_TOO = {**RECIPES, "plain": None}
# Empty groups first, between and last; one token; a whole block; and ragged blocks of both sizes.
COUNTS = [0, 37, 1, 0, 128, 131, 0]


def some_recipes(*names):
    return pytest.mark.parametrize("recipe", [PLAIN_TOO[name] for name in names], ids=names)


def values(draw, *shape, dtype):
    """Of another size in each row and each column, so that a misplaced scale shows.

    They have so few bits that no sum in the Hadamard transform rounds.
    """
    sizes = (2.0 ** draw.integers(-2, 1, *axes) for axes in ((*shape[:-1], 1), shape[-1:]))
    return ((32 * draw.normal(*shape)).round() / 32 * next(sizes) * next(sizes)).to(dtype)


class Problem(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor  # [G, N, K]
    bias: torch.Tensor
    dy: torch.Tensor
    counts: list[int]

    @classmethod
    def draw(cls, counts, n, k, device, dtype=BF16, spare=0, seed=0):
        """There are `spare` rows in no group."""
        draw, tokens, groups = Draw(seed), sum(counts) + spare, len(counts)
        shapes = (tokens, k), (groups, n, k), (groups, n), (tokens, n)
        return cls(*(values(draw, *shape, dtype=dtype).to(device) for shape in shapes), counts)

    def expected(self, recipe, before=None):
        return training_oracles.layer(*self, recipe, before)

    def layer(self, grouped):
        groups, n, k = self.weight.shape
        layer = training.GroupedLinear(groups, k, n) if grouped else training.Linear(k, n)
        for name in ("weight", "bias"):
            given = getattr(self, name)
            setattr(layer, name, torch.nn.Parameter(given if grouped else given[0]))
        return layer

    def step(self, layer, recipe, *split, call=None):
        """y, dx, dw and the bias's gradient. Backward runs outside the recipe."""
        x = self.x.detach().requires_grad_()
        with training.autocast(recipe):
            y = (layer if call is None else call)(x, *split)
        return y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), self.dy)

    def check(self, results, recipe):
        training_oracles.assert_matches(results[:3], self.expected(recipe))
        groups = self.dy.double().cpu()[: sum(self.counts)].split(self.counts)
        sums = torch.stack([rows.sum(0) for rows in groups])  # exact in float32 too
        training_oracles.assert_matches(results[3:], [(sums, 0)])

    def verify(self, recipe, grouped):
        split = (self.counts,) if grouped else ()
        self.check(self.step(self.layer(grouped), recipe, *split), recipe)
