"""Swaps a model's linear layers and stacked experts for others."""

from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from torch import nn

from qgemm._convert.find import Site, find_layers, log_exemptions
from qgemm._core import checks
from qgemm.nn import (
    adapt_parent,
    holds_stacked_experts,
    is_float_linear,
    only_multiplies,
    take_over,
)

Model = TypeVar("Model", bound=nn.Module)


def swap_layers(
    model: Model,
    skip: Iterable[str],
    replacement: Callable[[nn.Module], nn.Module],
    *,
    done: tuple[type[nn.Module], ...] = (),
    check: Callable[[str, nn.Module], None] = lambda name, layer: None,
    progress: str | None = None,
) -> Model:
    """Replace each layer that may be, unless its class is among those `done`, one at a time.

    `check` sees them all first, so that an error from it leaves the model as it was.
    """
    if not isinstance(model, nn.Module):
        raise checks.bad_type("model", model, "a torch.nn.Module")
    patterns = skip_patterns(skip)
    if is_float_linear(model) or holds_stacked_experts(model):
        if isinstance(model, done):
            return model
        if is_float_linear(model) and not only_multiplies(model):
            log_exemptions([Site([type(model).__name__], "it has a forward of its own")])
            return model
        return cast(Model, _replaced(model, replacement))

    sites = find_layers(model, patterns)
    sites = [site for site in sites if not isinstance(model.get_submodule(site.names[0]), done)]
    log_exemptions(sites)
    chosen = [site.names for site in sites if site.exemption is None]
    for names in chosen:
        check(f"model.{names[0]}", model.get_submodule(names[0]))
    if progress:
        from tqdm.auto import tqdm

        chosen = tqdm(chosen, desc=progress, unit="layer")
    for names in chosen:
        layer = model.get_submodule(names[0])
        new = replacement(layer)
        for name in names if new is not layer else ():
            replace_layer(model, name, new)
    return model


def replace_layer(model: nn.Module, name: str, new: nn.Module) -> None:
    """Put `new` in the place of the layer `name`, with that layer's hooks."""
    parent = model.get_submodule(name.rpartition(".")[0])
    take_over(new, model.get_submodule(name), replaces=True)
    model.set_submodule(name, new)
    adapt_parent(parent)


def _replaced(layer: nn.Module, replacement: Callable[[nn.Module], nn.Module]) -> nn.Module:
    new = replacement(layer)
    take_over(new, layer, replaces=True)
    return new


def skip_patterns(skip: Iterable[str]) -> tuple[str, ...]:
    if isinstance(skip, str):
        return (skip,)
    if isinstance(skip, Iterable):
        skip = tuple(skip)
        if all(isinstance(pattern, str) for pattern in skip):
            return skip
    raise ValueError(f"skip is {skip!r}. It must hold patterns of names, such as ['lm_head'].")
