"""Writes a quantized model's tensors and config in compressed-tensors' layout, or a model's own."""

import copy
import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers.core_model_loading import revert_weight_conversion

from qgemm import sparse
from qgemm._checkpoints import blocks, files
from qgemm._checkpoints.config import Scheme, describe, describe_blocks, describe_packed_experts
from qgemm._checkpoints.layers import PACKED
from qgemm._checkpoints.publish import replacing
from qgemm._core import checks
from qgemm._core.formats import MX_BLOCK
from qgemm._integrations.transformers.names import Skeleton, names_in_files
from qgemm._integrations.transformers.unreadable import warn_if_unreadable
from qgemm.nn import DOWN, GATE_UP, Experts, Linear, StaticLinear, holds_stacked_experts, recognize
from qgemm.nn._formats import layer_format

SHARD_BYTES = 5 * 10**9  # also the most host memory that a save takes


class _Deferred(NamedTuple):
    """A tensor that files hold otherwise than its layer does. It is made as its file is written."""

    nbytes: int
    make: Callable[[], Tensor]


Entries = dict[str, Tensor | _Deferred]


def save(model: Any, path: str) -> None:
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    if not isinstance(model, transformers.PreTrainedModel):
        raise checks.bad_type("model", model, "a transformers model")
    tensors, quantization = _contents(model)
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    settings = json.loads(config.to_json_string()) | {"quantization_config": quantization}
    settings.pop(files.POINTER, None)

    shards = _shards(tensors)
    with replacing(Path(path).expanduser(), settings, shards) as staging:
        if model.can_generate():
            model.generation_config.to_json_file(staging / files.GENERATION_CONFIG)
        total = sum(tensor.nbytes for tensor in tensors.values())
        with tqdm(total=total, desc="Saving", unit="B", unit_scale=True, disable=None) as bar:
            for file, keys in shards.items():
                shard = {key: _own_copy(tensors[key]) for key in keys}
                safetensors.torch.save_file(shard, staging / file, {"format": "pt"})
                bar.update(sum(tensor.nbytes for tensor in shard.values()))
                del shard


def _contents(model: Any) -> tuple[Entries, dict[str, Any]]:
    """The tensors by their names in the files, and the `quantization_config`."""
    modules = {_unwrapped(name): m for name, m in model.named_modules(remove_duplicate=False)}
    layers: dict[str, Any] = {
        name: m for name, m in modules.items() if isinstance(m, (Linear, Experts))
    }
    if not layers:
        raise ValueError("model has no qgemm.nn layers. Quantize it, or call its save_pretrained.")
    plain = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
    skeleton = Skeleton(type(model), model.config)
    of_experts = {layer.format for layer in layers.values() if isinstance(layer, Experts)}
    tensors, in_files = _float_entries(model, layers, plain, skeleton, "mxfp4" in of_experts)

    # Routers and experts are linear layers to vLLM, whatever they are here.
    matrices = (key for key, t in tensors.items() if key.endswith(".weight") and t.dim() == 2)
    ignore = {*plain, *(in_files.get(name, name) for name in plain)}
    ignore.update(key.removesuffix(".weight") for key in matrices)

    if model.config.model_type == "gpt_oss" and all(map(_fits_packed_stacks, layers.values())):
        for name, layer in layers.items():
            tensors.update(
                _packed_stacks(layer, in_files[name], skeleton.model.get_submodule(name))
            )
        return tensors, describe_packed_experts(sorted(ignore))

    # transformers reads experts with block scales only in DeepSeek's layout.
    as_deepseek = bool(of_experts) and {*map(_scheme, layers.values())} == {Scheme("fp8_block")}
    side, schemes = blocks.whole_side(layers.values()), {}
    for name, layer in layers.items():
        scheme = _scheme(layer)
        if isinstance(layer, Experts):
            parts = dict(_projections(layer, in_files[name], skeleton))
            # transformers finds the experts' scheme by a pattern that names them.
            schemes[_each_expert(in_files[name])] = scheme
        else:
            parts = {in_files[name]: _linear_state(layer)}
            schemes[name] = schemes[in_files[name]] = scheme
        renamed = {"weight": PACKED} if layer.format == "mxfp4" else {}
        for part, state in parts.items():
            if as_deepseek:
                state[blocks.SCALES] = _divided(state.pop("weight_scale"), state["weight"], side)
            tensors |= {f"{part}.{renamed.get(key, key)}": tensor for key, tensor in state.items()}
    stacks = [name for name, module in modules.items() if holds_stacked_experts(module)]
    if as_deepseek:
        return tensors, describe_blocks(sorted({*ignore, *stacks}), side)
    # vLLM asks for the scheme of each expert, even if the files hold them as one stack.
    ignore.update(_each_expert(name) for name in stacks if f"{name}.{DOWN}" in tensors)
    warn_if_unreadable(layers.values())
    multiply = "mxfp4" not in of_experts and any(map(skeleton.converts, skeleton.state))
    return tensors, describe(schemes, sorted(ignore), multiply)


def _float_entries(
    model: Any, layers: dict[str, Any], plain: list[str], skeleton: Skeleton, packed_experts: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    """The float tensors by their names in the files, and the names there of all these layers."""
    floats = _float_state(model, layers, skeleton)
    if any(map(skeleton.is_converted, layers)):
        # transformers would not convert scales along with codes, but it reads its own names too.
        _check_own_names_load(skeleton)
        return floats, {name: name for name in (*layers, *plain)}
    # Beside packed experts, transformers takes all that it converts for packed codes.
    converted = filter(skeleton.converts, floats) if packed_experts else ()
    as_they_are = [key for key in converted if skeleton.destination(key) == (key, True)]
    tensors = {key: floats.pop(key) for key in as_they_are}
    tensors |= revert_weight_conversion(model, floats)
    unconverted = (name for name in plain if not skeleton.is_converted(name))
    return tensors, names_in_files(model, [*layers, *unconverted])


def _scheme(layer: Linear | Experts) -> Scheme:
    return Scheme(layer.format, isinstance(layer, StaticLinear))


def _each_expert(stack: str) -> str:
    return rf"re:{re.escape(stack)}\.\d+\.\w+$"


def _unwrapped(name: str) -> str:
    """`name` without the step into any `torch.compile` wrapper."""
    return name.replace("._orig_mod", "")


def _float_state(model: Any, layers: dict[str, Any], skeleton: Skeleton) -> dict[str, Any]:
    """What lies outside the quantized layers, with each tied tensor once."""
    state = {_unwrapped(key): tensor for key, tensor in model.state_dict(keep_vars=True).items()}
    if hollow := next((key for key, tensor in state.items() if tensor.is_meta), None):
        raise ValueError(f"model.{hollow} is on the meta device. It must hold values to be saved.")
    for name, layer in layers.items():
        for key in layer.state_dict(prefix=f"{name}.", keep_vars=True):
            del state[key]
    _check_config_fits(state, layers, skeleton)
    for alias, source in model.all_tied_weights_keys.items():
        if alias in state and state[alias] is state.get(source):
            del state[alias]
    return {key: tensor.detach() for key, tensor in state.items()}


def _check_config_fits(floats: dict[str, Any], layers: dict[str, Any], skeleton: Skeleton) -> None:
    """A checkpoint that its config does not describe cannot load, yet would replace a good one."""
    wanted = {key: tuple(tensor.shape) for key, tensor in skeleton.state.items()}
    found = {key: tuple(tensor.shape) for key, tensor in floats.items()}
    originals = dict(skeleton.model.named_modules(remove_duplicate=False))
    for name, layer in layers.items():
        if isinstance(layer, Experts):  # the order of their axes differs from model to model
            stacks = [key for key in wanted if key.rpartition(".")[0] == name] or [name]
            found |= {key: wanted.get(key, (layer.num_experts,)) for key in stacks}
            continue
        shape = layer.out_features, layer.in_features
        if not isinstance(originals.get(name), nn.Linear | None):
            raise ValueError(f"{name} was a Conv1D. compressed-tensors holds only nn.Linear.")
        found[f"{name}.weight"] = shape
        if layer.bias is not None:
            found[f"{name}.bias"] = shape[:1]
    # Further float tensors, such as a head of the user's, are saved and harm no reader.
    for key in [*wanted, *(key for key in found if key not in floats)]:
        if found.get(key) != wanted.get(key):
            ours, theirs = (
                f"{key} of shape {side[key]}" if key in side else f"no {key}"
                for side in (found, wanted)
            )
            raise ValueError(
                f"model has {ours}, but its config gives {theirs}, so the checkpoint would not "
                "load. Make model.config describe the model."
            )


def _check_own_names_load(skeleton: Skeleton) -> None:
    for key in skeleton.state:
        if skeleton.destination(key) != (key, True):
            raise ValueError(
                f"transformers converts {key} as it loads, so it would not read back. To "
                "save the model, put the layers that its files join or reorder in skip."
            )


def _linear_state(layer: Linear) -> Entries:
    state: dict[str, Any] = layer.state_dict(keep_vars=True)
    if "input_zero_point" in state:
        state["input_zero_point"] = state["input_zero_point"].char()
    if (meta := state.pop("weight_meta", None)) is not None:
        state["weight"] = _Deferred(
            layer.out_features * layer.in_features,
            lambda: sparse.decompress(layer.weight, meta)[:, : layer.in_features],
        )
    return state


def _divided(scales: Any, weight: Any, side: int) -> _Deferred:
    rows, columns = (size // side for size in weight.shape)
    make = functools.partial(blocks.divided, scales, side, rows, columns)
    return _Deferred(rows * columns * scales.itemsize, make)


def _fits_packed_stacks(layer: Linear | Experts) -> bool:
    is_packed = isinstance(layer, Experts) and layer.format == "mxfp4"
    return is_packed and blocks.whole_side([layer]) >= MX_BLOCK


def _packed_stacks(layer: Experts, stack: str, original: nn.Module) -> Entries:
    """The experts in gpt-oss's layout, with their channels in the order that `original` has."""
    arithmetic = recognize(original)
    assert arithmetic is not None
    entries: Entries = {}

    def in_original_order(name: str, tensor: Tensor) -> Tensor:
        order = arithmetic.in_halves(name, torch.arange(tensor.shape[1], device="cpu")).argsort()
        return tensor.cpu()[:, order]

    for name in (GATE_UP, DOWN):
        weights = getattr(layer, name)
        blocks = weights.weight.unflatten(2, (-1, MX_BLOCK // 2))
        parts = {"blocks": blocks, "scales": weights.weight_scale, "bias": weights.bias}
        for key, tensor in parts.items():
            make = functools.partial(in_original_order, name, tensor)
            entries[f"{stack}.{name}_{key}"] = _Deferred(tensor.nbytes, make)
    return entries


def _projections(layer: Experts, stack: str, skeleton: Skeleton) -> Iterator[tuple[str, Entries]]:
    """The name and the state of each expert's gate, up and down, as of linear layers."""
    spelling = skeleton.spelling(stack)
    if spelling is None:
        raise ValueError(
            f"{type(skeleton.model).__name__}'s files hold {stack} as one stack, which "
            "compressed-tensors has no layout for. To save it, quantize with 'experts' in skip; "
            "or, for gpt-oss, quantize the experts alone, to 'mxfp4'."
        )
    layout, inner = layer_format(layer.format), layer.intermediate_size
    step, half = layout.block[0] if layout.block else 1, layer.gate_up_proj.weight.shape[1] // 2
    if half % step:
        raise ValueError(
            f"{stack} has {inner} channels, so a block of scales spans gate and up, which files "
            "hold apart. qgemm.hf.from_pretrained(..., 'fp8_block') gives experts that save."
        )
    places = (
        (layer.gate_up_proj, 0, inner, layer.hidden_size),
        (layer.gate_up_proj, half, inner, layer.hidden_size),
        (layer.down_proj, 0, layer.hidden_size, inner),
    )
    for expert in range(layer.num_experts):
        for part, (weights, first, rows, columns) in zip(spelling, places, strict=True):
            state: Entries = {
                "weight": weights.weight[expert, first : first + rows, : layout.width(columns)],
                "weight_scale": weights.weight_scale[expert, first // step :][: -(-rows // step)],
            }
            if weights.bias is not None:
                state["bias"] = weights.bias[expert, first : first + rows]
            yield f"{stack}.{expert}.{part}", state


def _shards(tensors: Entries) -> dict[str, list[str]]:
    """The keys that go into each file."""
    groups: list[list[str]] = []
    room = -1
    for key in sorted(tensors):
        if tensors[key].nbytes > room:
            groups.append([])
            room = SHARD_BYTES
        groups[-1].append(key)
        room -= tensors[key].nbytes
    if len(groups) == 1:
        return {files.WEIGHTS: groups[0]}
    name = "model-{:05}-of-{:05}.safetensors".format
    return {name(number, len(groups)): keys for number, keys in enumerate(groups, 1)}


def _own_copy(entry: Tensor | _Deferred) -> Tensor:
    """safetensors refuses views, and tensors that share memory."""
    tensor = entry if isinstance(entry, Tensor) else entry.make()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
