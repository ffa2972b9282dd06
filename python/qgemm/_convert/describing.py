"""Tells a diffusers model's config which layers are quantized, so that its saves load."""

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


def describe_layers(model: nn.Module) -> None:
    owners: Any = (each for each in model.modules() if hasattr(type(each), "register_to_config"))
    for owner in owners:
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
