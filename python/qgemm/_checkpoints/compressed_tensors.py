"""`quant_method: "compressed-tensors"`, the layout of llm-compressor and of most saves."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from qgemm._checkpoints import packed, tiles
from qgemm._checkpoints.reader import (
    PACKED,
    LayerScheme,
    Reader,
    checked,
    in_tiles,
    own_side,
    require,
    tile_of,
    unsupported,
)
from qgemm._checkpoints.tensors import GLOBAL_SCALE, ZERO_POINT, Matrix, Shape, State, Stored
from qgemm._core.formats import (
    ALL_SCHEMES,
    BLOCK,
    E4M3,
    MX_BLOCK,
    SCHEMES,
    SQUARE_BLOCK,
    Format,
    Scheme,
)

METHODS = ("compressed-tensors",)

_UNPACKED = ("float-quantized", "int-quantized", "naive-quantized", "mixed-precision", "dense")
_G_IDX, _REORDERED = "weight_g_idx", ["group", "dynamic", True]  # the latter are of `actorder`
# qgemm's own key: the config groups whose weights are 2:4. Other readers take them as dense.
_SPARSE_GROUPS = "sparse_groups"
# transformers decodes all that it stacks or splits by one group: the first with a pattern that says
# "experts". Under an FP8 group it multiplies codes of any dtype by their scales, and passes floats
# on. Under any other it wants packed codes, which vLLM does not take for INT8. So this group, which
# sorts first, is FP8 and matches no layer.
_HINT, _HINT_TARGET = "experts_hint", "re:no_experts$"
# vLLM decodes the layers that it joins by one scheme. This group gives it one that it refuses.
_UNFUSABLE = "vllm_cannot_fuse"
# The config groups that quantize attention's queries, keys and values. qgemm only keeps them.
ATTENTION_GROUPS, _ATTENTION = "attention_groups", re.compile(r"(Attention|attn)\$?$")
_UNREADABLE = "unreadable"  # as the weights of a group, it stops other readers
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


class _Reader(Reader):
    """Integers may be packed in words or have a byte each, whatever their bits."""

    def shape(self, stored: Stored, format: Format) -> Shape:
        if not format.element.is_integer or self.is_rounded(stored.get("weight")):
            return super().shape(stored, format)
        if "weight" in stored:
            n, k = stored.read(["weight"], [torch.int8]).shape
        else:
            n, k = stored.read(["weight_shape"], (*packed.WORD, torch.int64), [(2,)]).tolist()
        return n, k

    def weight(self, stored: Stored, layer: LayerScheme, shape: Shape) -> Matrix:
        format, (n, k) = layer.scheme.weight, shape
        in_words = format.element.is_integer and (is_packed(layer.scheme) or PACKED in stored)
        if not in_words or layer.source or self.is_rounded(stored.get("weight")):
            return super().weight(stored, layer, shape)
        state = {"weight_scale": self.scales(stored, format, shape)}
        grid = state["weight_scale"].shape
        if "weight" in stored:
            state["weight"] = _in_bytes(stored, "weight", format, [shape])
        else:
            state["weight"] = stored.read([PACKED], packed.WORD, [(n, packed.words(k, format))])
        if format.zero_points and getattr(stored.get(ZERO_POINT), "dtype", None) == torch.int8:
            state[ZERO_POINT] = _in_bytes(stored, ZERO_POINT, format, [tuple(grid), (1,)]).expand(
                grid
            )
        elif format.zero_points:
            state[ZERO_POINT] = stored.read(
                [ZERO_POINT], packed.WORD, [(packed.words(n, format), grid[1])]
            )
        if layer.ordered or (_G_IDX in stored and stored[_G_IDX].max() >= 0):
            state |= packed.order(stored, _G_IDX, format, k)
        stored.used |= stored.keys() & {_G_IDX}  # all -1 is none

        def unsigned(codes: torch.Tensor, count: int) -> torch.Tensor:
            if codes.dtype == torch.int8:
                return codes.view(torch.uint8) + packed.middle(format)
            return packed.unpack(codes, count, format)

        def decode(state: State) -> State:
            state["weight"] = unsigned(state["weight"], k)
            if ZERO_POINT in state:
                state[ZERO_POINT] = unsigned(state[ZERO_POINT].t(), n).t()
            return packed.from_unsigned(state, format)

        return Matrix(state, k, decode)


def _in_bytes(
    stored: Stored, key: str, format: Format, shapes: list[tuple[int, ...]]
) -> torch.Tensor:
    codes, limit = stored.read([key], [torch.int8], shapes), packed.middle(format)
    if int(codes.min()) < -limit or int(codes.max()) >= limit:
        raise ValueError(
            f"{stored.path(key)} must lie from {-limit} to {limit - 1}, by config.json."
        )
    return codes


def read(config: dict[str, Any]) -> Reader:
    require(config.get("sparsity_config") or {}, "format", None, "dense", within="sparsity_config.")
    require(config, "transform_config", None, {})
    require(config, "format", None, *_UNPACKED, *map(_storage, SCHEMES.values()))
    listed = (config.get("config_groups") or {}).items()
    named = {name: group for name, group in listed if group["targets"] and name != _UNFUSABLE}
    groups = {
        n: each for n, each in named.items() if each.get("weights") not in (None, _UNREADABLE)
    }
    side = own_side(config, (group["weights"].get("block_structure") for group in groups.values()))
    targets: dict[str, LayerScheme] = {}
    others = []
    for name, group in groups.items():
        group = group | {"format": group.get("format") or config.get("format") or "dense"}
        layer = _tiled_scheme(name, group, name in (config.get(_SPARSE_GROUPS) or []), side)
        others += [targets[target] for target in checked(group["targets"]) if target in targets]
        targets.update(dict.fromkeys(group["targets"], layer))
    targets.pop(_HINT_TARGET, None)
    attention = {
        name: group
        for name, group in named.items()
        if name not in groups and all(map(_ATTENTION.search, group["targets"]))
    }
    is_compressed = config.get("quantization_status") == "compressed"
    return _Reader(
        dict(sorted(targets.items())),
        checked(config.get("ignore") or []),
        side,
        {ATTENTION_GROUPS: attention} if attention else {},
        others,
        rounded=not is_compressed or config.get("format") == "dense",
    )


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
    for group in groups.values():  # vLLM's packed experts fail where this is left out
        if group["format"] == "pack-quantized":
            group["weights"].setdefault("group_size", -1)
    storage = {group["format"] for group in groups.values()}
    sparse = [name for name, (_, layer) in keys.items() if layer.scheme.weight.sparse]
    needs_hint = multiply and any(layer.scheme.weight.element is not E4M3 for _, layer in order)
    if needs_hint or not groups:  # transformers 5.17 fails on a config with no group
        groups[_HINT] = _group(LayerScheme("fp8"), [_HINT_TARGET])
    return {
        "quant_method": METHODS[0],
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


def stop_transformers(config: dict[str, Any], cause: str, and_vllm: bool) -> None:
    """Make it fail with an error that quotes `cause`. vLLM passes over a group with no targets."""
    targets = ["vllm_cannot_read_these_experts"] * and_vllm
    config["config_groups"][cause] = {"targets": targets, "weights": _UNREADABLE}


def restore_kept(config: dict[str, Any]) -> None:
    """Put what was kept of any family's config in this one's terms."""
    if scheme := config.get("kv_cache_scheme"):  # some have a word, or a part of its keys
        by_tensor = _group(LayerScheme("fp8", static=True), [])["input_activations"]
        config["kv_cache_scheme"] = {**by_tensor, **(scheme if isinstance(scheme, dict) else {})}
    # transformers decodes by the first group, so these sort last.
    for index, group in enumerate(config.pop(ATTENTION_GROUPS, {}).values()):
        config["config_groups"][f"kept_{index}"] = group


def is_packed(scheme: Scheme) -> bool:
    """Whether its codes go by the name `PACKED`."""
    element = scheme.weight.element
    return element.packing > 1 or (element.is_integer and scheme.activation is None)


def entries(name: str, state: State, scheme: Scheme, k: int) -> State:
    """The tensors of the matrix `name`, as files hold them."""
    state, format = dict(state), scheme.weight
    if is_packed(scheme) and format.element.is_integer:
        state = packed.to_unsigned(state, format, k)
        state["weight_shape"] = torch.tensor(state["weight"].shape)
        state["weight"] = packed.pack(state["weight"], format)
        if ZERO_POINT in state:
            state[ZERO_POINT] = packed.pack(state[ZERO_POINT].t(), format).t()
    if format.global_scale:
        if len(scales := state[GLOBAL_SCALE].unique()) > 1:
            raise ValueError(f"{name}.{GLOBAL_SCALE} differs from row to row. Files hold only one.")
        state[GLOBAL_SCALE] = scales.reciprocal()
    if "input_zero_point" in state:
        state["input_zero_point"] = state["input_zero_point"].char()
    names = {"g_idx": _G_IDX, "weight": PACKED if is_packed(scheme) else "weight"}
    return {names.get(key, key): tensor for key, tensor in state.items()}


def _tiled_scheme(name: str, group: dict[str, Any], sparse: bool, side: int) -> LayerScheme:
    """8-bit weights in bytes may have blocks and groups of any size."""
    weights = group["weights"]
    key = {"block": "block_structure", "group": "group_size"}.get(weights.get("strategy"))
    is_plain = weights.get("num_bits") == 8 and group["format"] in _UNPACKED
    tile = tile_of(weights, key, f"{name}.weights.") if key and is_plain else None
    if tile == (1, MX_BLOCK) and weights.get("scale_dtype") == str(torch.uint8):
        return _scheme(name, group | {"format": _storage(SCHEMES["mxfp8_e4m3"])}, sparse, side)
    native = [(1, size) for size in tiles.GROUPS] if key == "group_size" else []
    native += [(side, side)] * (weights.get("type") == "float")
    if tile is None or tile in native or weights.get("symmetric") is False:
        return _scheme(name, group, sparse, side)
    # Its inputs are quantized if the tiles are whole blocks, so any strategy of theirs will do.
    inputs = group.get("input_activations")
    strategy = "token" if inputs and inputs.get("dynamic") else "tensor"
    by_channel = group | {
        "weights": weights | {"strategy": "channel"},
        "input_activations": inputs and inputs | {"strategy": strategy},
    }
    return in_tiles(_scheme(name, by_channel, sparse, side), tile)


def _scheme(name: str, group: dict[str, Any], sparse: bool, side: int) -> LayerScheme:
    """Narrow all schemes down key by key, so that an error names the key that none allows."""
    schemes = [
        s
        for s in ALL_SCHEMES.values()
        if s.weight.sparse == sparse and not s.weight.rule.power_of_two
    ]
    # A weight-only scheme takes whatever activations no other does, and leaves them in 16 bits.
    schemes.sort(key=lambda scheme: scheme.activation is None)
    inputs = group.get("input_activations")
    static = bool(inputs) and group["input_activations"].get("dynamic") is not True
    ordered = (group.get("weights") or {}).get("actorder") in _REORDERED
    layers = (LayerScheme(scheme.name, static, ordered) for scheme in schemes)
    candidates = {
        layer: _accepted(layer, side)
        for layer in layers
        if not (static and layer.scheme.activation and is_packed(layer.scheme))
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
    accepted = {"format": [group["format"]]}
    if not weight.is_mx and not weight.global_scale:
        accepted["format"] += [*_UNPACKED, *["pack-quantized"] * weight.element.is_integer]
    for section in ("weights", "input_activations"):
        for key, value in group.get(section, {}).items():
            if key != "scale_dtype":  # the tensors tell
                accepted[f"{section}.{key}"] = [value, *_ALSO.get(f"{section}.{key}={value}", [])]
    reordered = _REORDERED if weight.element.is_integer and is_packed(layer.scheme) else []
    return accepted | {"weights.actorder": [None, False, "weight", "static", *reordered]}


def _storage(scheme: Scheme) -> str:
    weight, packing = scheme.weight, "pack-" * is_packed(scheme)
    if weight.is_mx or weight.global_scale:
        return f"{'mx' if weight.is_mx else 'nv'}fp{weight.element.bits}-{packing}quantized"
    return f"{packing or ('int-' if weight.element.is_integer else 'float-')}quantized"


def _group(layer: LayerScheme, targets: list[str], side: int = BLOCK) -> dict[str, Any]:
    weight, activation = layer.scheme.weight, layer.scheme.activation
    if weight.block == SQUARE_BLOCK:
        weight, activation = (
            weight.with_block((side, side)),
            activation and activation.with_block((1, side)),
        )
    group: dict[str, Any] = {"targets": targets, "format": _storage(layer.scheme)}
    group["weights"] = _arguments(weight, "channel", dynamic=False)
    if layer.ordered:
        group["weights"]["actorder"] = _REORDERED[0]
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
        arguments |= {
            "strategy": "tensor_" * format.global_scale + "group",
            "group_size": format.block[1],
        }
    elif format.block:
        arguments |= {"strategy": "block", "block_structure": list(format.block)}
    is_byte = format.scale_dtype.itemsize == 1
    return arguments | ({"scale_dtype": str(format.scale_dtype)} if is_byte else {})
