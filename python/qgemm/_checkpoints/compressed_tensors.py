"""`quant_method: "compressed-tensors"`, the layout of llm-compressor and of most saves."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from qgemm._checkpoints.reader import (
    PACKED,
    LayerScheme,
    Reader,
    block_shapes,
    matches,
    require,
    unsupported,
)
from qgemm._checkpoints.tensors import Entries
from qgemm._core.formats import BLOCK, E4M3, SCHEMES, SQUARE_BLOCK, Format

METHOD = "compressed-tensors"

_UNPACKED = ("float-quantized", "int-quantized", "naive-quantized", "mixed-precision")
# qgemm's own key: the config groups whose weights are 2:4. Other readers take them as dense.
_SPARSE_GROUPS = "sparse_groups"
# transformers decodes all that it stacks or splits by one group: the first with a pattern that says
# "experts". Under an FP8 group it multiplies codes of any dtype by their scales, and passes floats
# on. Under any other it wants packed codes, which vLLM does not take for INT8. So this group, which
# sorts first, is FP8 and matches no layer.
_HINT, _HINT_TARGET = "experts_hint", "re:no_experts$"
# vLLM decodes the layers that it joins by one scheme. This group gives it one that it refuses.
_UNFUSABLE = "vllm_cannot_fuse"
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
    groups = config["config_groups"].items()
    groups = [(name, group) for name, group in groups if group["targets"] and name != _UNFUSABLE]
    shapes = ((group.get("weights") or {}).get("block_structure") for _, group in groups)
    side = next((int(shape[0]) for shape in shapes if shape in block_shapes(config)), BLOCK)
    targets = {}
    for name, group in groups:
        group = group | {"format": group.get("format") or config["format"]}
        layer = _scheme(name, group, name in (config.get(_SPARSE_GROUPS) or []), side)
        targets.update(dict.fromkeys(_patterns(group["targets"]), layer))
    targets.pop(_HINT_TARGET, None)
    return Reader(targets, _patterns(config.get("ignore") or []), side)


def describe(
    layers: dict[str, LayerScheme], ignore: list[str], side: int, multiply: bool
) -> dict[str, Any]:
    """The config of a model with these linear layers, by name, and experts, by pattern.

    With `multiply`, transformers takes the tensors that it converts as unpacked.
    """
    targets: dict[tuple[bool, LayerScheme], list[str]] = defaultdict(list)
    for name, layer in layers.items():
        targets[name.startswith("re:") and len(set(layers.values())) > 1, layer].append(name)
    # With `dequantize=True`, transformers decodes every linear layer by the first group. Other
    # formats fail on MX's scales, while MX would misread theirs.
    order = sorted(targets, key=lambda key: (key[0], key[1].scheme.weight.is_mx))
    # To vLLM, "Linear" outranks the names of the layers that it joins, such as q, k and v.
    if [is_experts for is_experts, _ in order].count(False) == 1:
        targets[order[0]] = ["Linear"]
    keys = {f"group_{index}": key for index, key in enumerate(order)}
    groups = {name: _group(key[1], targets[key], side) for name, key in keys.items()}
    storage = {group["format"] for group in groups.values()}
    sparse = [name for name, (_, layer) in keys.items() if layer.scheme.weight.sparse]
    if multiply and any(layer.scheme.weight.element is not E4M3 for _, layer in order):
        groups[_HINT] = _group(LayerScheme("fp8"), [_HINT_TARGET])
    return {
        "quant_method": METHOD,
        "quantization_status": "compressed",
        "format": storage.pop() if len(storage) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": ignore,
        **({_SPARSE_GROUPS: sparse} if sparse else {}),
    }


def are_alike(layers: Iterable[LayerScheme | None]) -> bool:
    """Whether other readers take these for one scheme. None is a float layer."""
    return len({str(layer and _group(layer, [])) for layer in layers}) == 1


def stop_vllm(config: dict[str, Any], fused: list[str]) -> None:
    """Make it fail at these layers of its own. They match no layer in transformers."""
    weights = _group(LayerScheme("fp8"), [])["weights"]
    config["config_groups"][_UNFUSABLE] = {"targets": fused, "format": "dense", "weights": weights}


def stop_transformers(config: dict[str, Any], cause: str) -> None:
    """Make it fail with an error that quotes `cause`. vLLM passes over a group with no targets."""
    config["config_groups"][cause] = {"targets": [], "weights": "unreadable"}


def cache_scheme(scheme: Any) -> dict[str, Any]:
    """The `kv_cache_scheme` of any family. That of "fp8" is the word "static"."""
    by_tensor = _group(LayerScheme("fp8", static=True), [])["input_activations"]
    return scheme if isinstance(scheme, dict) else dict(by_tensor)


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


def _scheme(name: str, group: dict[str, Any], sparse: bool, side: int) -> LayerScheme:
    """Narrow all schemes down key by key, so that an error names the key that none allows."""
    candidates = {
        layer: _accepted(layer, side)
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


def _accepted(layer: LayerScheme, side: int) -> dict[str, list[Any]]:
    """The values of a group's keys that mean this scheme: those that qgemm writes, and others."""
    weight, group = layer.scheme.weight, _group(layer, [], side)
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


def _group(layer: LayerScheme, targets: list[str], side: int = BLOCK) -> dict[str, Any]:
    weight, activation = layer.scheme.weight, layer.scheme.activation
    if weight.block == SQUARE_BLOCK:
        weight, activation = (
            weight.with_block((side, side)),
            activation and activation.with_block((1, side)),
        )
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
