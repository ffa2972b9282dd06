"""Saves a quantized model in the layout that other readers can take it in."""

import copy
import itertools
import json
import operator
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import transformers
from torch import nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import convert_file_size_to_int

from qgemm._checkpoints import (
    GENERATION_CONFIG,
    POINTER,
    Placed,
    is_packed,
    lay_out,
    write,
)
from qgemm._core import checks
from qgemm._integrations.transformers import llama4
from qgemm._integrations.transformers.names import Names, each_projection, names_in_files
from qgemm.nn import Experts, Linear, holds_stacked_experts

# Steps into the wrappers of `torch.compile`, and of PEFT.
_COMPILED, _ADAPTED = ("_orig_mod",), ("base_layer", "original_module")
# Arguments of transformers' method that change nothing in what qgemm writes.
_MOOT = ("safe_serialization", "save_function", "save_original_format", "save_peft_format", "token")


def save_as_method(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    *,
    max_shard_size: int | str | None = None,
    **options: Any,
) -> None:
    """`save`, with the arguments of `PreTrainedModel.save_pretrained`."""
    for key, value in options.items():
        if value and key not in _MOOT:
            raise ValueError(f"{key} is {value!r}. A model with qgemm.nn layers is saved without.")
    if state_dict is not None and not _is_state_of(model, state_dict):
        raise ValueError(
            "state_dict is not the model's own. Load it into the model, and save that."
        )
    if is_main_process:
        shard_bytes = convert_file_size_to_int(max_shard_size) if max_shard_size else None
        save(model, os.fspath(save_directory), shard_bytes)


def save(model: Any, path: str, shard_bytes: int | None = None) -> None:
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    if not isinstance(model, transformers.PreTrainedModel):
        raise checks.bad_type("model", model, "a transformers model")
    tensors, quantization = _contents(model)
    if has_adapter := bool(_adapters(model)):
        quantization["producer"]["adapter"] = True
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    settings = json.loads(config.to_json_string()) | {"quantization_config": quantization}
    settings.pop(POINTER, None)

    def write_others(staging: Path) -> None:
        if has_adapter:  # transformers then writes only that
            cast(Any, model)._save_without_qgemm(staging)
        if model.can_generate():
            model.generation_config.to_json_file(staging / GENERATION_CONFIG)

    write(Path(path).expanduser(), settings, tensors, shard_bytes, write_others)


def _contents(model: Any) -> tuple[Iterable[tuple[str, Any]], dict[str, Any]]:
    """The tensors by their names in the files, and the `quantization_config`."""
    modules = _unwrapped(model, model.named_modules(remove_duplicate=False))
    layers: dict[str, Any] = {
        name: m for name, m in modules.items() if isinstance(m, (Linear, Experts))
    }
    if not layers:
        raise ValueError("model has no qgemm.nn layers. Quantize it, or call its save_pretrained.")
    plain = [name for name, m in modules.items() if isinstance(m, nn.Linear) and name not in layers]
    names = Names.of(type(model), model.config)
    experts = [layer for layer in layers.values() if isinstance(layer, Experts)]
    has_packed = any(map(is_packed, experts))
    floats, in_files = _float_entries(model, layers, plain, names, has_packed)
    quantizer = getattr(model, "hf_quantizer", None)
    floats = llama4.unstacked(model, floats) | getattr(quantizer, "kept_tensors", {})

    # Routers and experts are linear layers to vLLM, whatever they are here.
    matrices = (key for key, t in floats.items() if key.endswith(".weight") and t.dim() == 2)
    ignore = {*plain, *(in_files.get(name, name) for name in plain)}
    ignore.update(key.removesuffix(".weight") for key in matrices)
    stacks = [name for name, module in modules.items() if holds_stacked_experts(module)]
    placed = [
        Placed(layer, name, in_files[name], _matrices(layer, in_files[name], names))
        for name, layer in layers.items()
    ]
    multiply = not has_packed and any(map(names.converts, names.state))
    kept = getattr(quantizer, "kept_settings", {})
    tensors, quantization = lay_out(placed, ignore, stacks, kept, model.config.model_type, multiply)
    return itertools.chain(sorted(floats.items()), tensors), quantization


def _matrices(layer: Linear | Experts, in_files: str, names: Names) -> list[str]:
    if isinstance(layer, Linear):
        return [in_files]
    return list(each_projection(in_files, layer.num_experts, names.spelling(in_files)))


def _float_entries(
    model: Any, layers: dict[str, Any], plain: list[str], names: Names, packed_experts: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    """The float tensors by their names in the files, and the names there of all these layers."""
    floats = _float_state(model, layers, names)
    if any(names.converts(f"{name}.weight") for name in layers):
        # transformers would not convert scales along with codes, but it reads its own names too.
        _check_own_names_load(names)
        return floats, {name: name for name in (*layers, *plain)}
    # Beside packed experts, transformers takes all that it converts for packed codes.
    converted = filter(names.converts, floats) if packed_experts else ()
    as_they_are = [key for key in converted if names.destination(key) == (key, None)]
    tensors = {key: floats.pop(key) for key in as_they_are}
    model = names.model if _adapters(model) else model  # it has the adapter's conversions
    tensors |= revert_weight_conversion(model, floats)
    unconverted = (name for name in plain if not names.converts(f"{name}.weight"))
    return tensors, names_in_files(model, [*layers, *unconverted])


def _adapters(model: Any) -> set[str]:
    """The names of those that transformers has loaded into the model."""
    return set(model.peft_config) if model._hf_peft_config_loaded else set()


def _unwrapped(model: Any, named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The model's modules or tensors, by the names that they have with no wrapper or adapter."""
    adapters = _adapters(model)
    steps, plain = _COMPILED + _ADAPTED * bool(adapters), {}
    for name, thing in named:
        if adapters.isdisjoint(parts := name.split(".")):
            plain[".".join(part for part in parts if part not in steps)] = thing
    return plain


def _is_state_of(model: Any, given: dict[str, Any]) -> bool:
    own = model.state_dict()
    shapes = ({key: tensor.shape for key, tensor in state.items()} for state in (own, given))
    return operator.eq(*shapes) and all(
        bool(given[key].to(tensor.device).eq(tensor).all()) for key, tensor in own.items()
    )


def _float_state(model: Any, layers: dict[str, Any], names: Names) -> dict[str, Any]:
    """What lies outside the quantized layers, with each tied tensor once."""
    # `state_dict` would unpack every prepacked layer at once.
    unsaved = dict(model.named_non_persistent_buffers(remove_duplicate=False))
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    state = _unwrapped(model, ((key, tensor) for key, tensor in named if key not in unsaved))
    if hollow := next((key for key, tensor in state.items() if tensor.is_meta), None):
        raise ValueError(f"model.{hollow} is on the meta device. It must hold values to be saved.")
    for name, layer in layers.items():
        for key, _ in (*layer.named_parameters(name), *layer.named_buffers(name)):
            del state[key]
    _check_config_fits(state, layers, names)
    for alias, source in model.all_tied_weights_keys.items():
        if alias in state and state[alias] is state.get(source):
            del state[alias]
    return {key: tensor.detach() for key, tensor in state.items()}


def _check_config_fits(floats: dict[str, Any], layers: dict[str, Any], names: Names) -> None:
    """A checkpoint that its config does not describe cannot load, yet would replace a good one."""
    wanted = {key: tuple(tensor.shape) for key, tensor in names.state.items()}
    found = {key: tuple(tensor.shape) for key, tensor in floats.items()}
    originals = dict(names.model.named_modules(remove_duplicate=False))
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


def _check_own_names_load(names: Names) -> None:
    for key in names.state:
        if names.destination(key) != (key, None):
            raise ValueError(
                f"transformers converts {key} as it loads, so it would not read back. To "
                "save the model, put the layers that its files join or reorder in skip."
            )
