"""Swaps a model's linear layers and stacked experts for others."""

from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from torch import nn

from qgemm._convert.find import Site, find_layers, log_exemptions
from qgemm._convert.wrappers import fetched, move_wrappers
from qgemm._core import checks
from qgemm.nn import (
    Experts,
    Linear,
    adapt_parent,
    holds_stacked_experts,
    is_float_linear,
    is_sharded,
    only_multiplies,
    parallel,
    take_over,
    unwrap,
)

Model = TypeVar("Model", bound=nn.Module)
Replacement = Callable[[nn.Module], nn.Module]


def swap_layers(
    model: Model,
    skip: Iterable[str],
    replacement: Replacement,
    *,
    done: tuple[type[nn.Module], ...] = (),
) -> Model:
    """Replace each layer that may be, unless its class is among those `done`, one at a time."""
    sites = sites_of(model, skip, done)
    log_exemptions(sites)
    for names in (site.names for site in sites if site.exemption is None):
        model = swap(model, names, replacement)
    return model


def sites_of(
    model: nn.Module, skip: Iterable[str], done: tuple[type[nn.Module], ...] = ()
) -> list[Site]:
    """As `find_layers`, but a model that is itself a layer is the one site, named ""."""
    if not isinstance(model, nn.Module):
        raise checks.bad_type("model", model, "a torch.nn.Module")
    patterns = skip_patterns(skip)
    if is_float_linear(model) or holds_stacked_experts(model):
        is_odd = is_float_linear(model) and not (isinstance(model, done) or only_multiplies(model))
        sites = [Site([""], "it has a forward of its own" if is_odd else None)]
    else:
        sites = find_layers(model, patterns)
    return [site for site in sites if not isinstance(model.get_submodule(site.names[0]), done)]


def swap(model: Model, names: list[str], replacement: Replacement) -> Model:
    """Replace the layer that has these `names`. If it is the model, return its replacement."""
    layer = model.get_submodule(names[0])
    with fetched(layer):
        new = replacement(layer)
    if new is layer:
        return model
    _succeed(new, layer)
    if layer is model:
        return cast(Model, new)
    for name in names:
        _place(model, name, new)
    return model


def replace_layer(model: nn.Module, name: str, new: nn.Module) -> None:
    """Put the whole layer `new` in the place of `name`, sharded, hooked and wrapped as that is."""
    layer = model.get_submodule(name)
    check_not_in_fsdp(name, layer)
    _succeed(new, layer)
    _place(model, name, new)


def check_not_in_fsdp(name: str, layer: nn.Module) -> None:
    if getattr(layer, "_is_fsdp_managed_module", False):
        raise ValueError(
            f"{name} is under FSDP, which would go on using its old weight. Quantize or dequantize "
            "the model first, and then call fully_shard."
        )


def _succeed(new: nn.Module, layer: nn.Module) -> None:
    take_over(new, layer, replaces=True)
    if isinstance(new, Linear | Experts) and is_sharded(layer) and not is_sharded(new):
        parallel().shard_like(new, layer)
    move_wrappers(new, layer)


def _place(model: nn.Module, name: str, new: nn.Module) -> None:
    # A wrapper refers to its layer, and that cycle would keep the old one's memory.
    unwrap(model.get_submodule(name))
    model.set_submodule(name, new)
    adapt_parent(model.get_submodule(name.rpartition(".")[0]))


def skip_patterns(skip: Iterable[str]) -> tuple[str, ...]:
    if isinstance(skip, str):
        return (skip,)
    if isinstance(skip, Iterable):
        skip = tuple(skip)
        if all(isinstance(pattern, str) for pattern in skip):
            return skip
    raise ValueError(f"skip is {skip!r}. It must hold patterns of names, such as ['lm_head'].")
