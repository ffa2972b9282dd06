"""Puts a checkpoint into a folder so that, whenever the process dies, the folder holds a whole one.

A checkpoint is several files, and the folder may hold others, so no rename can swap it. But a
config can name its weights' index, and one rename swaps a config:

    step                                       the folder loads as
    write the files in a hidden subfolder      the old checkpoint
    swap in a config that points at them       the new one, from the subfolder
    delete the old files, link the new ones    the same
    swap in the config without the pointer     the new one, by the usual names
"""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from tqdm.auto import tqdm

from qgemm._checkpoints.files import (
    ADAPTER_FILES,
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    POINTER,
    WEIGHTS,
    read_json,
    shards,
)
from qgemm._checkpoints.reader import is_own
from qgemm._checkpoints.tensors import Deferred, Entries, check_values

SHARD_BYTES = 5 * 10**9  # also the most host memory that a save takes

_STAGING = ".qgemm-save-"
_QUANTIZED = re.compile(r"\.(weight|weight_scale\w*|input_scale|\w+_proj_scales)$")
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


@contextlib.contextmanager
def write(
    folder: Path, config: dict[str, Any], tensors: Entries, shard_bytes: int | None
) -> Iterator[Path]:
    """Make these `folder`'s checkpoint, with what the caller puts in the folder that is yielded."""
    keys = _shards(tensors, shard_bytes or SHARD_BYTES)
    with _replacing(folder, config, keys) as staging:
        yield staging
        total = sum(tensor.nbytes for tensor in tensors.values())
        with tqdm(total=total, desc="Saving", unit="B", unit_scale=True, disable=None) as bar:
            for file in keys:
                shard = {key: _own_copy(tensors[key]) for key in keys[file]}
                for key in filter(_QUANTIZED.search, shard):
                    check_values(key, shard[key])  # or it would not load
                safetensors.torch.save_file(shard, staging / file, {"format": "pt"})
                bar.update(sum(tensor.nbytes for tensor in shard.values()))
                del shard


@contextlib.contextmanager
def _replacing(folder: Path, config: dict[str, Any], keys: dict[str, list[str]]) -> Iterator[Path]:
    """Yield a folder to write the files of `keys` in, and then make them `folder`'s checkpoint."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"path is {folder}, a file. It must be a folder, or not exist.")
    old = _own_files(folder)
    for file in (CONFIG, GENERATION_CONFIG, WEIGHTS, INDEX, *keys, *_adapter_files(config)):
        if file not in old and os.path.lexists(folder / file):
            raise FileExistsError(
                f"{folder / file} is not part of a checkpoint that qgemm saved, so it is not "
                "replaced. Move it away, or save to another folder."
            )
    staging = folder / f"{_STAGING}{uuid.uuid4().hex}"
    staging.mkdir(parents=True)
    pending = f"{staging.name}/pending.safetensors.index.json"
    try:
        yield staging
        if WEIGHTS not in keys:
            _write_index(staging / INDEX, keys, "")
        # The index comes first, so that no shard is ever in the folder without a record of it.
        new = sorted(os.listdir(staging), key=lambda file: file != INDEX)
        _write_index(folder / pending, keys, f"{staging.name}/")
        _write_json(staging / "pending.json", config | {POINTER: pending})
        _write_json(staging / CONFIG, config)
        for path in staging.iterdir():
            # safetensors' files are private. A file system with one mode for all may refuse chmod.
            if path.stat().st_mode != (staging / CONFIG).stat().st_mode:
                shutil.copymode(staging / CONFIG, path)
            _flush(path)
    except BaseException:
        shutil.rmtree(staging)
        raise

    os.replace(staging / "pending.json", folder / CONFIG)
    for file in sorted(old - {CONFIG}, key=lambda file: file == INDEX):
        (folder / file).unlink(missing_ok=True)
    for file in new:
        _link(staging / file, folder / file)
    os.replace(staging / CONFIG, folder / CONFIG)
    for leftover in folder.glob(_STAGING + "[0-9a-f]" * 32):
        shutil.rmtree(leftover)


def _shards(tensors: Entries, shard_bytes: int) -> dict[str, list[str]]:
    """The keys that go into each file."""
    groups: list[list[str]] = []
    room = -1
    for key in sorted(tensors):
        if tensors[key].nbytes > room:
            groups.append([])
            room = shard_bytes
        groups[-1].append(key)
        room -= tensors[key].nbytes
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}
    name = "model-{:05}-of-{:05}.safetensors".format
    return {name(number, len(groups)): keys for number, keys in enumerate(groups, 1)}


def _own_copy(entry: Tensor | Deferred) -> Tensor:
    """safetensors refuses views, and tensors that share memory."""
    tensor = entry if isinstance(entry, Tensor) else entry.make()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def _own_files(folder: Path) -> set[str]:
    """The names of the files of the checkpoint in `folder`, if qgemm saved it."""
    try:
        config = read_json(folder / CONFIG)
        if not is_own(config["quantization_config"]):
            return set()
    except (AttributeError, FileNotFoundError, KeyError, ValueError):
        return set()
    listed = shards(folder / INDEX) if (folder / INDEX).exists() else []
    own = {CONFIG, GENERATION_CONFIG, WEIGHTS, INDEX, *_adapter_files(config)}
    return own.union(filter(_SHARD.fullmatch, listed))


def _adapter_files(config: dict[str, Any]) -> tuple[str, ...]:
    """Those that were saved with the model. An adapter that the user put beside it is theirs."""
    producer = config["quantization_config"]["producer"]
    return ADAPTER_FILES[:2] if isinstance(producer, dict) and producer.get("adapter") else ()


def _write_index(path: Path, keys: dict[str, list[str]], prefix: str) -> None:
    weight_map = {key: prefix + file for file in keys for key in keys[file]}
    size = sum((path.parent / file).stat().st_size for file in keys)
    _write_json(path, {"metadata": {"total_size": size}, "weight_map": weight_map})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", "utf-8")


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # exFAT and mounted buckets have no hard links
        copy = shutil.copyfile(source, source.with_suffix(".copy"))
        _flush(copy)
        os.replace(copy, target)
