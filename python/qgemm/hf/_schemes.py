"""Reads and writes the `quantization_config` of a checkpoint."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from qgemm.nn._formats import layer_format

PRODUCER = {"producer": "qgemm"}

_BLOCK = [128, 128]
_STORAGE = ("float-quantized", "int-quantized", "naive-quantized", "mixed-precision")
_LOADABLE = (
    "qgemm loads 16-bit checkpoints; compressed-tensors with FP8 or INT8 weights and activations "
    "and scales by tensor, channel or (FP8) 128 x 128 block; and quant_method 'fp8' with scales "
    "by tensor or 128 x 128 block."
)


class Scheme(NamedTuple):
    format: str  # of `qgemm.nn`
    static: bool = False  # whether the input's scale is in the checkpoint


class Schemes(NamedTuple):
    by_target: dict[str, Scheme]  # a target is a layer's name, "re:" and a pattern, or a class
    ignore: Sequence[str] = ()

    def of(self, *names: str) -> Scheme | None:
        """The scheme of the linear layer with these names. The narrowest target wins."""
        if any(_matches(name, target) for target in self.ignore for name in names):
            return None
        for name in names:
            if name in self.by_target:
                return self.by_target[name]
        for target in sorted(key for key in self.by_target if key.startswith("re:")):
            if any(_matches(name, target) for name in names):
                return self.by_target[target]
        return self.by_target.get("Linear")


def take_schemes(config: dict[str, Any]) -> Schemes | None:
    """Remove the quantization from a model's config, and return it. None is 16 bits."""
    sections = [config, config.get("text_config") or {}]
    keys = ("quantization_config", "compression_config")
    found = [section.pop(key, None) for section in sections for key in keys]
    quantization = next(filter(None, found), None)
    if quantization is None:
        return None
    try:
        _require(quantization, "quant_method", "compressed-tensors", "fp8")
        if quantization["quant_method"] == "fp8":
            _require(config, "expert_dtype", None, "fp8")
            return _fp8(quantization)
        return _compressed_tensors(quantization)
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"quantization_config in config.json is malformed: {error!r}") from error


def describe(layers: dict[str, Scheme], ignore: list[str]) -> dict[str, Any]:
    """The compressed-tensors config of a model whose quantized `layers` have these schemes."""
    names = defaultdict(list)
    for name, scheme in layers.items():
        names[scheme].append(name)
    commonest, *others = sorted(names, key=lambda scheme: -len(names[scheme]))
    groups = [_group(commonest, ["Linear"]), *(_group(scheme, names[scheme]) for scheme in others)]
    storage = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storage.pop() if len(storage) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignore,
        **PRODUCER,
    }


def _matches(name: str, target: str) -> bool:
    return bool(re.match(target[3:], name)) if target.startswith("re:") else name == target


def _require(section: dict[str, Any], key: str, *allowed: object, within: str = "") -> None:
    if section.get(key) not in allowed:
        found = f"{within}{key} {section[key]!r}" if section.get(key) is not None else None
        raise ValueError(f"config.json has {found or f'no {within}{key}'}. {_LOADABLE}")


def _fp8(config: dict[str, Any]) -> Schemes:
    """Its lists of 16-bit layers are not read: the dtype of each weight tells the same."""
    _require(config, "fmt", None, "e4m3")
    _require(config, "expert_dtype", None, "fp8")
    _require(config, "weight_block_size", None, _BLOCK)
    _require(config, "activation_scheme", None, "dynamic", "static")
    format = "fp8_block" if config.get("weight_block_size") else "fp8"
    return Schemes({"Linear": Scheme(format, config.get("activation_scheme") == "static")})


def _compressed_tensors(config: dict[str, Any]) -> Schemes:
    sparsity = config.get("sparsity_config") or {}
    _require(sparsity, "format", None, "dense", within="sparsity_config.")
    if config.get("transform_config"):
        raise ValueError(f"config.json has a transform_config, of rotations. {_LOADABLE}")
    _require(config, "format", *_STORAGE)
    by_target = {}
    for name, group in config["config_groups"].items():
        by_target.update(dict.fromkeys(_patterns(group["targets"]), _scheme(group, f"{name}.")))
    return Schemes(by_target, _patterns(config.get("ignore") or []))


def _patterns(targets: list[str]) -> list[str]:
    if not isinstance(targets, list):
        raise TypeError(f"{targets!r} is not a list")
    for target in targets:
        _matches("", target)  # a bad pattern fails here, before any weight is read
    return targets


def _scheme(group: dict[str, Any], within: str) -> Scheme:
    _require(group, "format", None, *_STORAGE, within=within)
    _require(group, "output_activations", None, within=within)
    for key in ("weights", "input_activations"):
        if not group.get(key):
            raise ValueError(f"config.json has no {within}{key}. {_LOADABLE}")
        _require(group[key], "num_bits", 8, within=f"{within}{key}.")

    weights, at = group["weights"], f"{within}weights."
    _require(weights, "type", "float", "int", within=at)
    _require(weights, "symmetric", None, True, within=at)
    is_fp8, blocks = weights["type"] == "float", weights.get("strategy") == "block"
    _require(weights, "strategy", "tensor", "channel", *["block"] * is_fp8, within=at)
    if blocks:
        _require(weights, "block_structure", _BLOCK, "128x128", within=at)

    inputs, at = group["input_activations"], f"{within}input_activations."
    _require(inputs, "type", weights["type"], within=at)
    _require(inputs, "symmetric", None, True, *[False] * (not is_fp8), within=at)
    _require(inputs, "dynamic", None, True, False, within=at)
    static = not inputs.get("dynamic")
    finer = [] if static else ["token", "group"] if blocks else ["token"]
    _require(inputs, "strategy", "tensor", *finer, within=at)
    if inputs["strategy"] == "group":
        _require(inputs, "group_size", _BLOCK[1], within=at)

    if is_fp8:
        return Scheme("fp8_block" if blocks else "fp8", static)
    return Scheme("int8_azp" if inputs.get("symmetric") is False else "int8", static)


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    layout = layer_format(scheme.format)
    kind = "int" if layout.dtype == torch.int8 else "float"
    common = {"num_bits": 8, "type": kind, "symmetric": True, "dynamic": False}
    weights = {**common, "strategy": "channel"}
    inputs = {**common, "strategy": "tensor", "symmetric": not layout.asymmetric}
    if layout.block:
        weights |= {"strategy": "block", "block_structure": _BLOCK}
    if not scheme.static:
        share = {"strategy": "group", "group_size": _BLOCK[1]} if layout.block else {}
        inputs |= {"dynamic": True, "strategy": "token", **share}
    storage = f"{kind}-quantized"
    return {"targets": targets, "format": storage, "weights": weights, "input_activations": inputs}
