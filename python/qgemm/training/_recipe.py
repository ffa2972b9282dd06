"""Recipes, and which one is in force."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.utils.checkpoint

from qgemm._core import checks
from qgemm._core.formats import E4M3, E5M2, FORMATS, Format, format_named
from qgemm._ops import ROUNDINGS

# A recipe is named for the format of its activations, less the element that `fp8_format` sets.
_FORMATS = {
    name.removesuffix(f"_{E4M3.name}"): format
    for name, format in FORMATS.items()
    if not (format.element is E5M2 or format.element.is_integer or format.global_scale)
}
# Under "hybrid", a gradient takes the E5M2 format with the same scales, where there is one.
_HYBRID = {
    name: wide
    for name, format in _FORMATS.items()
    for wide in FORMATS.values()
    if (format.element, wide.element, wide.block) == (E4M3, E5M2, format.block)
}
ACTIVATION, WEIGHT, GRADIENT = "activation", "weight", "gradient"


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
        checks.one_of("format", self.format, tuple(_FORMATS))
        checks.one_of("fp8_format", self.fp8_format, ("hybrid", "e4m3"))
        checks.one_of("rounding", self.rounding, ROUNDINGS)
        checks.one_of("with_rht", self.with_rht, (False, True))
        if self.with_rht and self.format != "mxfp4":
            raise ValueError(f"with_rht is True. For format {self.format!r} it must be False.")


def format_of(recipe: Recipe, role: str) -> Format:
    format = _FORMATS[recipe.format]
    if role == GRADIENT and recipe.fp8_format == "hybrid":
        return _HYBRID.get(recipe.format, format)
    # A weight's block is the tallest, so that it is the same along both axes.
    return (
        format_named(format.name, format.blocks[-1]) if role == WEIGHT and format.blocks else format
    )


def check_recipe(recipe: object) -> None:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise ValueError(f"recipe is {recipe!r}. It must be a qgemm.training.Recipe, or None.")


_Setting = Recipe | Literal["own"] | None  # outside every block, each layer follows its own


class _InForce(threading.local):
    def __init__(self) -> None:
        self.recipe: _Setting = "own"  # torch.compile would not see a class attribute change


in_force = _InForce()


def effective(own: Recipe | None) -> Recipe | None:
    """The recipe of the innermost `autocast` block, or outside them all, `own`."""
    return own if isinstance(in_force.recipe, str) else in_force.recipe


@contextlib.contextmanager
def _using(recipe: _Setting) -> Iterator[None]:
    outer, in_force.recipe = in_force.recipe, recipe
    try:
        yield
    finally:
        in_force.recipe = outer


@contextlib.contextmanager
def autocast(recipe: Recipe | None) -> Iterator[None]:
    """Put `recipe` in force for this thread. None restores plain precision. Blocks may nest.

    It overrides the recipes that `convert` bound. A backward pass that starts inside the block
    runs on this thread.
    """
    check_recipe(recipe)
    with _using(recipe):
        if torch.compiler.is_compiling():
            yield
        else:
            _bind_functions()
            with torch.autograd.set_multithreading_enabled(False):
                yield


def checkpoint(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`torch.utils.checkpoint.checkpoint`, where `use_reentrant` defaults to False."""
    return torch.utils.checkpoint.checkpoint(fn, *args, **{"use_reentrant": False, **kwargs})


# Checkpoints restore the forward pass's autocast and random state, and have no hook for any other.
# Nor can a layer record its own recipe: a compiled one runs no Python. But they all recompute to
# unpack a saved tensor, or in a custom function's backward, so both get the recipe of the forward.
def _bind_unpacking() -> None:
    hooks: Any = torch.autograd.graph.saved_tensors_hooks
    start = hooks.__init__

    def start_bound(self: Any, pack_hook: Any, unpack_hook: Any) -> None:
        if not isinstance(unpack_hook, torch.fx.GraphModule):  # which torch.compile inlines
            unpack_hook = _using(in_force.recipe)(unpack_hook)
        start(self, pack_hook, unpack_hook)

    hooks.__init__ = start_bound


@functools.cache
def _bind_functions() -> None:
    """It waits for the first recipe, so that a program with none pays nothing."""
    node: Any = torch.autograd.function.BackwardCFunction
    backward = node.apply

    def remember(self: Any) -> None:
        self._qgemm_recipe = in_force.recipe

    def apply(self: Any, *grads: Any) -> Any:
        if self._qgemm_recipe is in_force.recipe:
            return backward(self, *grads)
        with _using(self._qgemm_recipe):
            return backward(self, *grads)

    node._qgemm_recipe, node.__init__, node.apply = "own", remember, apply


_bind_unpacking()
