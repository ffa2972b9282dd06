"""Recipes, and which one is in force."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint

from qgemm._ops import checks, formats

_FORMATS = ("mxfp8", "mxfp4", "hifloat8", "fp8", "fp8_block")


@dataclass(frozen=True)
class Recipe:
    """How a layer's activations, weights and gradients are quantized.

    Attributes:
        format: "mxfp8", "mxfp4", "hifloat8", "fp8" or "fp8_block".
        fp8_format: For "mxfp8" and "fp8": "hybrid" makes gradients E5M2, and "e4m3" does not.
        rounding: "up" or "floor": how an MX format picks its powers of two.
        with_rht: For "mxfp4": mix each 16 tokens by a Hadamard transform before the weight
            gradient's operands are quantized.
    """

    format: str = "mxfp8"
    fp8_format: str = "hybrid"
    rounding: str = "up"
    with_rht: bool = False

    def __post_init__(self) -> None:
        checks.one_of("format", self.format, _FORMATS)
        checks.one_of("fp8_format", self.fp8_format, ("hybrid", "e4m3"))
        formats.check_rounding(self.rounding)
        checks.one_of("with_rht", self.with_rht, (False, True))
        if self.with_rht and self.format != "mxfp4":
            raise ValueError(f"with_rht is True. For format {self.format!r} it must be False.")


def serial_number(recipe: Recipe | None) -> int:
    """A small number that no other recipe has."""
    if recipe is None:
        return 0
    options = (recipe.fp8_format == "e4m3") + 2 * (recipe.rounding == "up") + 4 * recipe.with_rht
    return 1 + 8 * _FORMATS.index(recipe.format) + options


def check_recipe(recipe: object) -> None:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise ValueError(f"recipe is {recipe!r}. It must be a qgemm.training.Recipe, or None.")


class _InForce(threading.local):
    def __init__(self) -> None:
        self.recipe: Recipe | None = None  # torch.compile would not see a class attribute change


in_force = _InForce()


@contextlib.contextmanager
def autocast(recipe: Recipe | None) -> Iterator[None]:
    """Put `recipe` in force for this thread. None restores plain precision. Blocks may nest.

    A backward pass that starts inside the block runs on this thread, so that whatever it
    recomputes finds the recipe too.
    """
    check_recipe(recipe)
    outer, in_force.recipe = in_force.recipe, recipe
    try:
        if torch.compiler.is_compiling():
            yield
        else:
            with torch.autograd.set_multithreading_enabled(False):
                yield
    finally:
        in_force.recipe = outer


def checkpoint(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch's activation checkpointing, which recomputes `fn` under the recipe now in force.

    Keyword arguments go to `torch.utils.checkpoint.checkpoint`. `use_reentrant` defaults to False.
    """
    recipe = in_force.recipe

    def under_recipe(*inputs: Any, **options: Any) -> Any:
        with autocast(recipe):
            return fn(*inputs, **options)

    # The compiler traces `fn` once, and recomputes from that trace.
    run = fn if torch.compiler.is_compiling() else under_recipe
    return torch.utils.checkpoint.checkpoint(run, *args, **{"use_reentrant": False, **kwargs})
