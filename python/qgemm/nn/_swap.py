"""Swaps a model's linear layers and stacked experts for quantized ones."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar, cast

from torch import nn

from qgemm.nn._experts import Experts
from qgemm.nn._formats import layer_format
from qgemm.nn._linear import Linear, is_float_linear
from qgemm.nn._stacked import holds_stacked_experts
from qgemm.nn._survey import SKIPPED, Site, survey

Model = TypeVar("Model", bound=nn.Module)

logger = logging.getLogger("qgemm.nn")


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
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}. It must be a torch.nn.Module.")
    if is_float_linear(model) or holds_stacked_experts(model):
        return cast(Model, quantized(model, format))

    sites = survey(model, (skip,) if isinstance(skip, str) else tuple(skip))
    log_exemptions(sites)
    chosen = [site.names for site in sites if site.exemption is None]
    if progress:
        from tqdm.auto import tqdm

        chosen = tqdm(chosen, desc=f"quantizing to {format}", unit="layer")
    for names in chosen:
        layer = quantized(model.get_submodule(names[0]), format)
        for name in names:
            model.set_submodule(name, layer)
    return model


def quantized(layer: nn.Module, format: str) -> nn.Module:
    return (Linear if is_float_linear(layer) else Experts).from_float(layer, format)


def log_exemptions(sites: list[Site]) -> None:
    names_by_reason = defaultdict(list)
    for site in sites:
        if site.exemption is not None:
            names_by_reason[site.exemption].append(site.names[0])
    for reason, names in names_by_reason.items():
        level = logging.INFO if reason == SKIPPED else logging.WARNING
        logger.log(level, "Not quantized (%s): %s", reason, ", ".join(names))
