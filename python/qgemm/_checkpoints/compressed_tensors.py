"""`quant_method: "compressed-tensors"`, the layout of llm-compressor and of most saves."""

from collections import Counter, defaultdict
from typing import Any

from qgemm._checkpoints.reader import (
    PACKED,
    PRODUCER,
    LayerScheme,
    Reader,
    matches,
    require,
    unsupported,
)
from qgemm._checkpoints.tensors import Entries
from qgemm._core.formats import E4M3, SCHEMES, Format

METHOD = "compressed-tensors"

_UNPACKED = ("float-quantized", "int-quantized", "naive-quantized", "mixed-precision")
# qgemm's own key: the config groups whose weights are 2:4. Other readers take them as dense.
_SPARSE_GROUPS = "sparse_groups"
# transformers decodes all that it stacks or splits by one group: the first with a pattern that says
# "experts". Under an FP8 group it multiplies codes of any dtype by their scales, and passes floats
# on. Under any other it wants packed codes, which vLLM does not take for INT8. So this group, which
# sorts first, is FP8 and matches no layer.
_HINT, _HINT_TARGET = "experts_hint", "re:no_experts$"
# What else reads as a value that qgemm writes: defaults, and scales that it can give more finely.
_ALSO: dict[str, list[Any]] = {
    "weights.symmetric=True": [None],
    "weights.dynamic=False": [None],
    "weights.strategy=channel": ["tensor"],
    "weights.block_structure=[128, 128]": ["128x128"],
    "input_activations.symmetric=True": [None],
    "input_activations.dynamic=False": [None],
    "input_activations.strategy=token": ["tensor"],
    "input_activations.strategy=group": ["tensor", "token"],
    "input_activations.group_size=128": [None, -1],
}


def read(config: dict[str, Any]) -> Reader:
    require(config.get("sparsity_config") or {}, "format", None, "dense", within="sparsity_config.")
    require(config, "transform_config", None, {})
    require(config, "format", *_UNPACKED, *(_storage(scheme.weight) for scheme in SCHEMES.values()))
    targets = {}
    for name, group in config["config_groups"].items():
        group = group | {"format": group.get("format") or config["format"]}
        layer = _scheme(name, group, name in (config.get(_SPARSE_GROUPS) or []))
        targets.update(dict.fromkeys(_patterns(group["targets"]), layer))
    targets.pop(_HINT_TARGET, None)
    return Reader(targets, _patterns(config.get("ignore") or []))


def describe(layers: dict[str, LayerScheme], ignore: list[str], multiply: bool) -> dict[str, Any]:
    """The config of a model whose `layers`, by name or pattern, have these schemes.

    With `multiply`, transformers takes the tensors that it converts as unpacked.
    """
    names = defaultdict(list)
    for name, layer in layers.items():
        names[layer].append(name)
    # With `dequantize=True`, transformers gives every linear layer the first group's scheme.
    linears = Counter(layer for name, layer in layers.items() if not name.startswith("re:"))
    order = sorted(names, key=lambda layer: -linears[layer])
    names[order[0]] = ["Linear"]
    schemes = {f"group_{index}": layer for index, layer in enumerate(order)}
    groups = {name: _group(layer, names[layer]) for name, layer in schemes.items()}
    storage = {group["format"] for group in groups.values()}
    sparse = [name for name, layer in schemes.items() if layer.scheme.weight.sparse]
    if multiply and any(layer.scheme.weight.element is not E4M3 for layer in order):
        groups[_HINT] = _group(LayerScheme("fp8"), [_HINT_TARGET])
    return {
        "quant_method": METHOD,
        "quantization_status": "compressed",
        "format": storage.pop() if len(storage) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": ignore,
        **({_SPARSE_GROUPS: sparse} if sparse else {}),
        **PRODUCER,
    }


def entries(state: dict[str, Any], format: Format) -> Entries:
    state = dict(state)
    if format.element.packing > 1:
        state[PACKED] = state.pop("weight")
    if "input_zero_point" in state:
        state["input_zero_point"] = state["input_zero_point"].char()
    return state


def _patterns(targets: list[str]) -> list[str]:
    if not isinstance(targets, list):
        raise TypeError(f"{targets!r} is not a list")
    for target in targets:
        matches("", target)  # a bad pattern fails here, before any weight is read
    return targets


def _scheme(name: str, group: dict[str, Any], sparse: bool) -> LayerScheme:
    """Narrow all schemes down key by key, so that an error names the key that none allows."""
    candidates = {
        layer: _accepted(layer)
        for scheme in SCHEMES.values()
        for layer in (LayerScheme(scheme.name), LayerScheme(scheme.name, static=True))
        if scheme.weight.sparse == sparse
    }
    for path in dict.fromkeys(path for accepted in candidates.values() for path in accepted):
        section, _, key = path.rpartition(".")
        value = ((group.get(section) or {}) if section else group).get(key)
        candidates = {c: keys for c, keys in candidates.items() if value in keys.get(path, [value])}
        if not candidates:
            raise unsupported(f"{name}.{path}", value)
    return next(iter(candidates))


def _accepted(layer: LayerScheme) -> dict[str, list[Any]]:
    """The values of a group's keys that mean this scheme: those that qgemm writes, and others."""
    weight, group = layer.scheme.weight, _group(layer, [])
    accepted = {"format": [group["format"]], "output_activations": [None]}
    if not weight.is_mx:
        accepted["format"] += _UNPACKED
    # A weight-only layer's activations stay 16-bit, however the checkpoint would quantize them.
    for section in ("weights", "input_activations"):
        for key, value in group.get(section, {}).items():
            if key != "scale_dtype":  # the tensors tell
                accepted[f"{section}.{key}"] = [value, *_ALSO.get(f"{section}.{key}={value}", [])]
    if weight.is_mx:
        accepted["weights.actorder"] = [None, False, "weight", "static"]
    return accepted


def _storage(weight: Format) -> str:
    if weight.is_mx:
        return f"mxfp{weight.element.bits}-{'pack-' * (weight.element.packing > 1)}quantized"
    return "int-quantized" if weight.element.is_integer else "float-quantized"


def _group(layer: LayerScheme, targets: list[str]) -> dict[str, Any]:
    weight, activation = layer.scheme.weight, layer.scheme.activation
    group: dict[str, Any] = {"targets": targets, "format": _storage(weight)}
    group["weights"] = _arguments(weight, "channel", dynamic=False)
    if activation is not None:
        by_tensor = activation.with_one_scale() if layer.static else activation
        group["input_activations"] = _arguments(by_tensor, "token", dynamic=not layer.static)
    return group


def _arguments(format: Format, row: str, dynamic: bool) -> dict[str, Any]:
    """What compressed-tensors calls QuantizationArgs. `row` is its word for a row's scale."""
    arguments: dict[str, Any] = {
        "num_bits": format.element.bits,
        "type": "int" if format.element.is_integer else "float",
        "symmetric": not format.zero_points,
        "dynamic": dynamic,
        "strategy": row if format.granularity == "row" else "tensor",
    }
    if format.block and format.block[0] == 1:
        arguments |= {"strategy": "group", "group_size": format.block[1]}
    elif format.block:
        arguments |= {"strategy": "block", "block_structure": list(format.block)}
    return arguments | ({"scale_dtype": str(format.scale_dtype)} if format.is_mx else {})
