"""`quant_method: "quark"`, AMD's layout, with 8-bit weights."""

import fnmatch
from typing import Any

from qgemm._checkpoints.reader import LayerScheme, Reader, in_tiles, require, tile_of, unsupported
from qgemm._core.formats import MX_BLOCK

METHODS = ("quark",)

_FORMATS = {"fp8_e4m3": ("fp8", "w8a16_fp8"), "int8": ("int8", "w8a16:int8/row")}


def read(config: dict[str, Any]) -> Reader:
    """`exclude` is not read: a layer that it names has no scales."""
    settings = {
        f"re:{fnmatch.translate(pattern)}": (f"layer_quant_config.{pattern}", each)
        for pattern, each in (config.get("layer_quant_config") or {}).items()
    }
    settings["Linear"] = "global_quant_config", config["global_quant_config"]
    for kind, each in (config.get("layer_type_quant_config") or {}).items():
        settings[kind] = f"layer_type_quant_config.{kind}", each
    targets = {
        target: _scheme(within, each)
        for target, (within, each) in settings.items()
        if each and each.get("weight")
    }
    rounded = (config.get("export") or {}).get("weight_format") == "fake_quantized"
    return Reader(targets, rounded=rounded)


def _scheme(within: str, settings: dict[str, Any]) -> LayerScheme:
    weight, inputs = settings["weight"], settings.get("input_tensors")
    if not isinstance(weight, dict):  # a list of stages, each quantizing the one before
        raise unsupported(f"{within}.weight", weight)
    require(settings, "bias", None, within=f"{within}.")
    within += ".weight."
    require(weight, "dtype", *_FORMATS, within=within)
    require(weight, "symmetric", None, True, within=within)
    require(weight, "qscheme", "per_tensor", "per_channel", "per_group", "per_block", within=within)
    if weight["qscheme"] == "per_channel":
        require(weight, "ch_axis", None, 0, -2, within=within)
    inputs = inputs if isinstance(inputs, dict) else {}
    static = bool(inputs) and not inputs.get("is_dynamic")
    layer = LayerScheme(_FORMATS[weight["dtype"]][inputs.get("dtype") != weight["dtype"]], static)
    if layer.format == "int8" and inputs.get("symmetric") is False:
        layer = layer._replace(format="int8_azp")
    key = {"per_group": "group_size", "per_block": "block_size"}.get(weight["qscheme"])
    if key is None:
        return layer
    if (tile := tile_of(weight, key, within)) is None:
        raise unsupported(within + key, None)
    is_mx = tile == (1, MX_BLOCK) and weight.get("scale_format") == "e8m0"
    return LayerScheme("mxfp8_e4m3") if is_mx else in_tiles(layer, tile)
