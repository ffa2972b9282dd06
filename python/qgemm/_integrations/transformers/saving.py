"""Saves a quantized model in the layout that other readers can take it in."""

import copy
import itertools
import json
import operator
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import torch.distributed
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.utils.hub import convert_file_size_to_int

from qgemm._checkpoints import GENERATION_CONFIG, POINTER, ROUNDED_EXPERTS, State, matrices, write
from qgemm._convert import offloading_hook
from qgemm._core import checks
from qgemm._integrations.transformers.names import Names
from qgemm._integrations.transformers.placement import Placement
from qgemm._integrations.transformers.rounded import RoundedExperts
from qgemm.nn import NORM, Experts, Linear, is_sharded, parallel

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
    compact: bool = False,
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
    if is_main_process or _is_spread(model):
        shard_bytes = convert_file_size_to_int(max_shard_size) if max_shard_size else None
        save(model, os.fspath(save_directory), shard_bytes, compact)


def save(model: Any, path: str, shard_bytes: int | None = None, compact: bool = False) -> None:
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    if not isinstance(model, transformers.PreTrainedModel):
        raise checks.bad_type("model", model, "a transformers model")
    tensors, quantization = _contents(model, compact)
    if has_adapter := bool(_adapters(model)):
        quantization["producer"]["adapter"] = True
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    settings = json.loads(config.to_json_string()) | {"quantization_config": quantization}
    for key in (POINTER, "distributed_config"):
        settings.pop(key, None)

    def write_others(staging: Path) -> None:
        if has_adapter:  # transformers then writes only that
            cast(Any, model)._save_without_qgemm(staging)
        if model.can_generate():
            model.generation_config.to_json_file(staging / GENERATION_CONFIG)

    if not _is_spread(model):
        write(Path(path).expanduser(), settings, tensors, shard_bytes, write_others)
        return
    # Every rank gathers first, so that none is left waiting for a writer that has failed.
    is_writer, failure = torch.distributed.get_rank() == 0, cast(Any, [None])
    gathered = [(key, tensor.cpu()) for key, tensor in tensors if is_writer]
    try:
        if is_writer:
            write(Path(path).expanduser(), settings, gathered, shard_bytes, write_others)
    except (OSError, ValueError) as error:
        failure = [error]
    torch.distributed.broadcast_object_list(failure)
    if failure[0] is not None:
        raise failure[0]


def _is_spread(model: Any) -> bool:
    """Whether ranks hold shards of it, and so must all take part in a save."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return any(isinstance(tensor, DTensor) for tensor in tensors)


def _contents(model: Any, compact: bool) -> tuple[Iterable[tuple[str, Any]], dict[str, Any]]:
    """The tensors by their names in the files, and the `quantization_config`."""
    paths = _unwrapped(model, ((name, name) for name, _ in model.named_modules(None, "", False)))
    modules = {name: model.get_submodule(path) for name, path in paths.items()}
    layers = {name: m for name, m in modules.items() if isinstance(m, (Linear, Experts))}
    if not layers:
        raise ValueError("model has no qgemm.nn layers. Quantize it, or call its save_pretrained.")
    names = Names.of(type(model), model.config)
    floats = _float_state(model, layers, names)

    def read(name: str) -> Iterable[tuple[State, int]]:
        layer = layers[name]
        layer = parallel().whole_layer(layer) if is_sharded(layer) else layer
        state = layer.state_dict().items()
        whole = {key: _whole(model, f"{paths[name]}.{key}", tensor) for key, tensor in state}
        return matrices(layer, whole)

    # With an adapter, the model has the adapter's conversions.
    converted = names.model if _adapters(model) else model
    placement = Placement(converted, names, modules, layers)
    rounded = RoundedExperts(names, {} if compact else placement.stacked(read), read, model.dtype)
    stacks: Iterable[tuple[str, Tensor]] = ()
    if rounded.formats:
        modules |= {name: names.model.get_submodule(name) for name in rounded.formats}
        in_codes = {name: layer for name, layer in layers.items() if name not in rounded.formats}
        placement = Placement(converted, names, modules, in_codes)
        # Some conversions look up the float parameter, which only the meta model still has.
        in_files = Placement(names.model, names, modules, in_codes).in_files
        stacks = (item for state in rounded.states() for item in in_files(state).items())
    quantizer = getattr(model, "hf_quantizer", None)
    floats = placement.in_files(floats) | getattr(quantizer, "kept_tensors", {})
    kept = getattr(quantizer, "kept_settings", {})
    kept = kept | ({ROUNDED_EXPERTS: rounded.formats} if rounded.formats else {})
    tensors, quantization = placement.lay_out(floats, read, kept)
    return itertools.chain(sorted(floats.items()), stacks, tensors), quantization


def _whole(model: Any, key: str, tensor: Tensor) -> Tensor:
    """The values of the model's tensor `key`, which accelerate may have offloaded."""
    if isinstance(tensor, DTensor):
        return tensor.full_tensor().detach()
    if not tensor.is_meta:
        return tensor.detach()
    owner = key
    while owner:
        owner = owner.rpartition(".")[0]
        if hook := offloading_hook(model.get_submodule(owner)):
            stored: Tensor = hook.weights_map[key.removeprefix(f"{owner}.")]
            return stored.to(tensor.dtype)
    raise ValueError(f"model.{key} is on the meta device. It must hold values to be saved.")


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
    state = _unwrapped(model, ((key, (key, tensor)) for key, tensor in named if key not in unsaved))
    for name, layer in layers.items():
        for key, _ in (*layer.named_parameters(), *layer.named_buffers()):
            if not key.startswith(NORM):
                del state[f"{name}.{key}"]
    _check_config_fits({key: tensor for key, (_, tensor) in state.items()}, layers, names)
    for alias, source in model.all_tied_weights_keys.items():
        if alias in state and source in state and state[alias][1] is state[source][1]:
            del state[alias]
    return {key: _whole(model, *found) for key, found in state.items()}


def _check_config_fits(floats: dict[str, Any], layers: dict[str, Any], names: Names) -> None:
    """A checkpoint that its config does not describe cannot load, yet would replace a good one."""
    wanted = {key: tuple(tensor.shape) for key, tensor in names.state.items()}
    found = {key: tuple(tensor.shape) for key, tensor in floats.items()}
    originals = dict(names.model.named_modules(remove_duplicate=False))
    for name, layer in layers.items():
        if isinstance(layer, Experts):  # the order of their axes differs from model to model
            stacks = names.tensors_of(name) if name in originals else [name]
            found |= {key: wanted.get(key, (layer.num_experts,)) for key in stacks}
            continue
        shape = layer.out_features, layer.in_features
        found[f"{name}.weight"] = shape if isinstance(layer, nn.Linear) else shape[::-1]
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
