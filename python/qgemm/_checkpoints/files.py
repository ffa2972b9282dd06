"""Finds and opens a checkpoint's files, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any, cast

import huggingface_hub
import safetensors.torch
import transformers
from torch import Tensor

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
POINTER = "transformers_weights"  # the key by which a config names its weights' file or index


def folder_with(name: str, *files: str) -> Path:
    """The folder `name`, or the hub's model of that name with those of `files` that it has."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists() or path.is_absolute() or name.startswith("."):
        raise FileNotFoundError(f"{name} is not a folder.")
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(files)))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}. It must hold a JSON object.")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    """JSON has no infinity, so transformers tags it. Mamba's configs hold one."""
    settings = read_json(folder / CONFIG)
    for key, kind in ((POINTER, str), ("text_config", dict)):
        if not isinstance(settings.get(key), kind | None):
            raise ValueError(f"{CONFIG} has {key} {settings[key]!r}. It must be a {kind.__name__}.")
    return cast(dict[str, Any], transformers.PreTrainedConfig._decode_special_floats(settings))


def shards(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    files = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not files or not all(isinstance(file, str) for file in files):
        raise ValueError(f"{index} has no weight_map that names each tensor's file.")
    return sorted(set(files))


def read_tensors(name: str, pointer: str | None) -> dict[str, Tensor]:
    """Every tensor, mapped from its file: it takes memory only once it is read."""
    entries = [pointer] if pointer else [WEIGHTS, INDEX]
    folder = folder_with(name, *entries)
    entry = next((file for file in entries if (folder / file).is_file()), None)
    if entry is None:
        raise FileNotFoundError(f"{name} has no {' or '.join(entries)}.")
    files = shards(folder / entry) if entry.endswith(".json") else [entry]
    folder = folder_with(name, *files)

    tensors = {}
    for file in files:
        try:
            tensors.update(safetensors.torch.load_file(folder / file))
        except safetensors.SafetensorError as error:
            raise ValueError(f"{folder / file} is cut short or damaged: {error}") from error
    return tensors
