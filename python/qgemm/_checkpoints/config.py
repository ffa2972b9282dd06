"""Reads and writes the `quantization_config` of a checkpoint."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from qgemm._checkpoints.blocks import SIDES
from qgemm._core.formats import BLOCK, MX_BLOCK
from qgemm.nn._formats import layer_format

PRODUCER = {"producer": "qgemm"}

_BLOCK = [BLOCK, BLOCK]
_MX = {"mxfp8-quantized": ("mxfp8_e4m3", 8), "mxfp4-pack-quantized": ("mxfp4", 4)}  # format, bits
_STORAGE = ("float-quantized", "int-quantized", "naive-quantized", "mixed-precision", *_MX)
# qgemm's own key: the config groups whose weights are 2:4. Other readers take them as dense.
_SPARSE_GROUPS = "sparse_groups"
# transformers decodes all that it stacks or splits by one group: the first with a pattern that says
# "experts". Under an FP8 group it multiplies codes of any dtype by their scales, and passes floats
# on. Under any other it wants packed codes, which vLLM does not take for INT8. So this group, which
# sorts first, is FP8 and matches no layer.
_HINT, _HINT_TARGET = "experts_hint", "re:no_experts$"
_LOADABLE = (
    "qgemm loads 16-bit checkpoints; compressed-tensors with FP8 or INT8 weights and activations "
    "and scales by tensor, channel or (FP8) 128 x 128 block, or with MXFP8 or MXFP4 weights; "
    "quant_method 'fp8' with scales by tensor or 128 x 128 block; and quant_method 'mxfp4'."
)


class Scheme(NamedTuple):
    format: str  # of `qgemm.nn`
    static: bool = False  # whether the input's scale is in the checkpoint


class Schemes(NamedTuple):
    by_target: dict[str, Scheme]  # a target is a layer's name, "re:" and a pattern, or a class
    ignore: Sequence[str] = ()
    side: int = BLOCK  # of a block of scales in the files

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

    def loaded_as(self, format: str, name: str) -> "Schemes":
        """These, if `format` is among them. Dense and sparse formats share their files' layout."""
        own = sorted({scheme.format for scheme in self.by_target.values()})
        if format in own:
            return self
        layout = layer_format(format)
        twin = layout.codes if layout.sparse else f"{format}_sparse"
        if twin not in own:
            raise ValueError(f"format is {format!r}, but {name} is quantized already, to {own}.")
        changed = [target for target, scheme in self.by_target.items() if scheme.format == twin]
        return self._replace(by_target=self.by_target | dict.fromkeys(changed, Scheme(format)))


def take_schemes(config: dict[str, Any]) -> Schemes | None:
    """Remove the quantization from a model's config, and return it. None is 16 bits."""
    sections = [config, config.get("text_config") or {}]
    keys = ("quantization_config", "compression_config")
    found = [section.pop(key, None) for section in sections for key in keys]
    quantization = next(filter(None, found), None)
    if quantization is None:
        return None
    try:
        _require(quantization, "quant_method", "compressed-tensors", "fp8", "mxfp4")
        if quantization["quant_method"] == "mxfp4":
            return Schemes({"Linear": Scheme("mxfp4")})
        if quantization["quant_method"] == "fp8":
            _require(config, "expert_dtype", None, "fp8")
            return _fp8(quantization)
        return _compressed_tensors(quantization)
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"quantization_config in config.json is malformed: {error!r}") from error


def is_own(config: dict[str, Any]) -> bool:
    """Whether qgemm wrote this `quantization_config`."""
    return PRODUCER.items() <= config.items()


def describe(layers: dict[str, Scheme], ignore: list[str], multiply: bool) -> dict[str, Any]:
    """The compressed-tensors config of a model whose `layers`, by name or pattern, have these.

    With `multiply`, transformers takes the tensors that it converts as unpacked.
    """
    names = defaultdict(list)
    for name, scheme in layers.items():
        names[scheme].append(name)
    # With `dequantize=True`, transformers gives every linear layer the first group's scheme.
    linears = Counter(scheme for name, scheme in layers.items() if not name.startswith("re:"))
    commonest, *others = sorted(names, key=lambda scheme: -linears[scheme])
    groups = [_group(commonest, ["Linear"]), *(_group(scheme, names[scheme]) for scheme in others)]
    storage = {group["format"] for group in groups}
    schemes = enumerate([commonest, *others])
    sparse = [f"group_{index}" for index, scheme in schemes if layer_format(scheme.format).sparse]
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    if multiply and any(layer_format(s.format).dtype != torch.float8_e4m3fn for s in names):
        named[_HINT] = _group(Scheme("fp8"), [_HINT_TARGET])
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storage.pop() if len(storage) == 1 else "mixed-precision",
        "config_groups": named,
        "ignore": ignore,
        **({_SPARSE_GROUPS: sparse} if sparse else {}),
        **PRODUCER,
    }


def describe_packed_experts(ignore: list[str]) -> dict[str, Any]:
    """The config of gpt-oss's layout, in which only stacks of experts are quantized."""
    return {"quant_method": "mxfp4", "modules_to_not_convert": ignore, **PRODUCER}


def describe_blocks(ignore: list[str], side: int) -> dict[str, Any]:
    """The config of DeepSeek's layout, in which every quantized layer is `"fp8_block"`."""
    scheme = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [side, side]}
    return {"quant_method": "fp8", **scheme, "modules_to_not_convert": ignore, **PRODUCER}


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
    # Only in qgemm's own files do smaller blocks repeat the scales of whole ones.
    sides = SIDES if is_own(config) else (BLOCK,)
    _require(config, "weight_block_size", None, *([side, side] for side in sides))
    _require(config, "activation_scheme", None, "dynamic", "static")
    block = config.get("weight_block_size")
    scheme = Scheme("fp8_block" if block else "fp8", config.get("activation_scheme") == "static")
    return Schemes({"Linear": scheme}, side=int(block[0]) if block else BLOCK)


def _compressed_tensors(config: dict[str, Any]) -> Schemes:
    sparsity = config.get("sparsity_config") or {}
    _require(sparsity, "format", None, "dense", within="sparsity_config.")
    if config.get("transform_config"):
        raise ValueError(f"config.json has a transform_config, of rotations. {_LOADABLE}")
    _require(config, "format", *_STORAGE)
    by_target = {}
    for name, group in config["config_groups"].items():
        _require(group, "format", None, *_STORAGE, within=f"{name}.")
        _require(group, "output_activations", None, within=f"{name}.")
        mx = _MX.get(group.get("format") or config["format"])
        scheme = _mx_scheme(group, f"{name}.", *mx) if mx else _scheme(group, f"{name}.")
        if name in (config.get(_SPARSE_GROUPS) or []) and scheme.format in ("fp8", "int8"):
            scheme = Scheme(f"{scheme.format}_sparse")
        by_target.update(dict.fromkeys(_patterns(group["targets"]), scheme))
    by_target.pop(_HINT_TARGET, None)
    return Schemes(by_target, _patterns(config.get("ignore") or []))


def _patterns(targets: list[str]) -> list[str]:
    if not isinstance(targets, list):
        raise TypeError(f"{targets!r} is not a list")
    for target in targets:
        _matches("", target)  # a bad pattern fails here, before any weight is read
    return targets


def _mx_scheme(group: dict[str, Any], within: str, format: str, bits: int) -> Scheme:
    """Activations stay 16-bit, so how the checkpoint would quantize them is not read."""
    weights, at = group["weights"], f"{within}weights."
    required = {"num_bits": bits, "type": "float", "strategy": "group", "group_size": MX_BLOCK}
    for key, value in required.items():
        _require(weights, key, value, within=at)
    _require(weights, "symmetric", None, True, within=at)
    _require(weights, "actorder", None, False, "weight", "static", within=at)
    return Scheme(format)


def _scheme(group: dict[str, Any], within: str) -> Scheme:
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
    for storage, (format, bits) in _MX.items():
        if format == scheme.format:
            scales = {"strategy": "group", "group_size": MX_BLOCK, "scale_dtype": str(torch.uint8)}
            weights = {**common, **scales, "num_bits": bits}
            return {"targets": targets, "format": storage, "weights": weights}
    weights = {**common, "strategy": "channel"}
    inputs = {**common, "strategy": "tensor", "symmetric": not layout.asymmetric}
    if layout.block:
        weights |= {"strategy": "block", "block_structure": _BLOCK}
    if not scheme.static:
        share = {"strategy": "group", "group_size": _BLOCK[1]} if layout.block else {}
        inputs |= {"dynamic": True, "strategy": "token", **share}
    storage = f"{kind}-quantized"
    return {"targets": targets, "format": storage, "weights": weights, "input_activations": inputs}
