"""Tells a diffusers model's config which layers are quantized, so that its saves load."""

import weakref
from collections import defaultdict
from typing import Any

from torch import nn

from qgemm._convert.find import without_adapters
from qgemm.nn import Experts, Linear


class _Method(str):
    """diffusers expects a member of its enum."""

    @property
    def value(self) -> str:
        return str(self)


METHOD = _Method("qgemm")


_OWNERS: weakref.WeakSet[Any] = weakref.WeakSet()  # since a part of one may be quantized alone


def note_owner(module: nn.Module, *_: Any) -> None:
    """A hook for the registering of any module's children."""
    if hasattr(type(module), "register_to_config"):
        _OWNERS.add(module)


def describe_layers(model: nn.Module) -> None:
    for module in model.modules():
        note_owner(module)
    for owner in list(_OWNERS):
        layers = defaultdict(list)
        for name, layer in owner.named_modules():
            if isinstance(layer, Linear | Experts):
                layers[layer.format].append(without_adapters(name))
        if layers:
            description = {"quant_method": METHOD.value, "layers": dict(layers)}
            owner.register_to_config(quantization_config=description)
        elif _is_ours(getattr(owner, "config", {}).get("quantization_config")):
            # diffusers has no call that removes an entry.
            kept = {key: each for key, each in owner.config.items() if "quantization" not in key}
            owner._internal_dict = type(owner.config)(kept)


def _is_ours(config: Any) -> bool:
    return (config if isinstance(config, dict) else getattr(config, "__dict__", {})).get(
        "quant_method"
    ) == METHOD
