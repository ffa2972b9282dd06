"""Swaps a model's linear layers and stacked experts for quantized ones."""

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from torch import nn

from qgemm._ops import checks
from qgemm.nn._experts import Experts
from qgemm.nn._formats import layer_format
from qgemm.nn._linear import Linear, check_weight, is_float_linear
from qgemm.nn._stacked import holds_stacked_experts
from qgemm.nn._survey import log_exemptions, survey

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    format: str = "fp8",
    *,
    skip: Iterable[str] = ("lm_head",),
    progress: bool = False,
) -> Model:
    """Replace the linear layers and the stacked experts in `model` with quantized ones, in place.

    `nn.Linear` and transformers' `Conv1D` become `Linear`, and experts become `Experts`. Layers go
    one at a time, so the peak memory is the model plus one layer. Those that the model needs as
    they are (tied layers, MoE routers, layers whose weights a parent reads, experts that compute
    something else) stay, and the logger `qgemm.nn` names them.

    Args:
        model: any module. A bare layer has no parent to change, so its replacement is returned.
        format: any that `Linear.from_float` takes.
        skip: fnmatch patterns for layers to leave alone. Each is tried on the ends of a layer's
            dotted name: `"down_proj"`, `"mlp.*"` and `"layers.0.*"` all match
            `model.layers.0.mlp.down_proj`.
        progress: whether to show a progress bar.
    """
    layer_format(format)
    label = f"quantizing to {format}" if progress else None
    replacement = functools.partial(quantized, format=format)
    return swap_layers(model, skip, replacement, check=check_weight, progress=label)


def quantized(layer: nn.Module, format: str) -> nn.Module:
    return (Linear if is_float_linear(layer) else Experts).from_float(layer, format)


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
    patterns = _patterns(skip)
    if is_float_linear(model) or holds_stacked_experts(model):
        return model if isinstance(model, done) else cast(Model, replacement(model))

    sites = survey(model, patterns)
    sites = [site for site in sites if not isinstance(model.get_submodule(site.names[0]), done)]
    log_exemptions(sites)
    chosen = [site.names for site in sites if site.exemption is None]
    for names in chosen:
        check(f"model.{names[0]}", model.get_submodule(names[0]))
    if progress:
        from tqdm.auto import tqdm

        chosen = tqdm(chosen, desc=progress, unit="layer")
    for names in chosen:
        layer = replacement(model.get_submodule(names[0]))
        for name in names:
            model.set_submodule(name, layer)
    return model


def _patterns(skip: Iterable[str]) -> tuple[str, ...]:
    if isinstance(skip, str):
        return (skip,)
    if isinstance(skip, Iterable):
        skip = tuple(skip)
        if all(isinstance(pattern, str) for pattern in skip):
            return skip
    raise ValueError(f"skip is {skip!r}. It must hold patterns of names, such as ['lm_head'].")
