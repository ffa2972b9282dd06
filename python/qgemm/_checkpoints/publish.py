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
import filecmp
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from qgemm._checkpoints.tensors import check_values

SHARD_BYTES = 5 * 10**9  # also the most host memory that a save takes

_STAGING = ".qgemm-save-"
_QUANTIZED = re.compile(r"\.(weight|weight_\w*scale\w*|input_scale|\w+_proj_scales)$")
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def write(
    folder: Path,
    config: dict[str, Any],
    tensors: Iterable[tuple[str, Tensor]],
    shard_bytes: int | None,
    write_others: Callable[[Path], None] = lambda staging: None,
    companions: Sequence[Path] = (),
) -> None:
    """Make these `folder`'s checkpoint, with the files that `write_others` puts in a folder.

    `config` is read once the tensors have run out. The `companions` are copied, and come before it.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"path is {folder}, a file. It must be a folder, or not exist.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        try:
            _replace(folder, config, tensors, shard_bytes or SHARD_BYTES, write_others, companions)
        except BaseException:
            if is_new and not os.listdir(folder):
                folder.rmdir()
            raise


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Saves take turns, or the folder could get one's config and another's weights."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):  # not every file system has locks
            import fcntl

            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            fcntl.flock(handle, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # a fork may share the handle
        yield


def _replace(
    folder: Path,
    config: dict[str, Any],
    tensors: Iterable[tuple[str, Tensor]],
    shard_bytes: int,
    write_others: Callable[[Path], None],
    companions: Sequence[Path],
) -> None:
    old, copied = _own_files(folder), {file.name for file in companions}
    # A killed run may have left copies, which are as good as new ones.
    same = {file.name for file in companions if _is_copy(folder / file.name, file)}
    needed = {CONFIG, GENERATION_CONFIG, WEIGHTS, INDEX, *_adapter_files(config), *copied}
    _check_free(folder, needed - old - same)
    staging = folder / f"{_STAGING}{uuid.uuid4().hex}"
    staging.mkdir(parents=True)
    pending = f"{staging.name}/pending.safetensors.index.json"
    try:
        write_others(staging)
        for original in companions:
            shutil.copyfile(original, staging / original.name)
        keys = _write_shards(staging, tensors, shard_bytes)
        _check_free(folder, keys.keys() - old)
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

    for name in sorted(copied - old - same):
        _link(staging / name, folder / name)
    os.replace(staging / "pending.json", folder / CONFIG)
    for file in sorted(old - {CONFIG}, key=lambda file: file == INDEX):
        (folder / file).unlink(missing_ok=True)
    for file in (file for file in new if file not in copied - old):
        _link(staging / file, folder / file)
    os.replace(staging / CONFIG, folder / CONFIG)
    for leftover in folder.glob(_STAGING + "[0-9a-f]" * 32):
        shutil.rmtree(leftover)


def _is_copy(path: Path, original: Path) -> bool:
    return path.is_file() and filecmp.cmp(path, original, shallow=False)


def _check_free(folder: Path, files: set[str]) -> None:
    for file in sorted(files):
        if os.path.lexists(folder / file):
            raise FileExistsError(
                f"{folder / file} is not part of a checkpoint that qgemm saved, so it is not "
                "replaced. Move it away, or save to another folder."
            )


def _write_shards(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], limit: int
) -> dict[str, list[str]]:
    """Return the keys in each file. The files get their names once their count is known."""
    groups: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    addresses: set[int] = set()

    def finish() -> None:
        safetensors.torch.save_file(shard, folder / str(len(groups)), {"format": "pt"})
        groups.append(list(shard))
        shard.clear()
        addresses.clear()

    room = limit
    with tqdm(desc="Saving", unit="B", unit_scale=True, disable=None) as bar:
        for key, tensor in tensors:
            if shard and tensor.nbytes > room:
                finish()
                room = limit
            # safetensors refuses tensors that are strided, or that overlap.
            is_apart = tensor.is_cpu and tensor.untyped_storage().nbytes() == tensor.nbytes
            if not (is_apart and tensor.is_contiguous()) or tensor.data_ptr() in addresses:
                tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
            shard[key] = tensor
            addresses.add(tensor.data_ptr())
            if _QUANTIZED.search(key):
                check_values(key, shard[key])  # or it would not load
            room -= tensor.nbytes
            bar.update(tensor.nbytes)
            del tensor
            if room <= 0:  # before the next is made
                finish()
                room = limit
        if shard:
            finish()
    count = len(groups)
    names = (
        [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        if count > 1
        else [WEIGHTS]
    )
    for index, name in enumerate(names):
        (folder / str(index)).rename(folder / name)
    return dict(zip(names, groups, strict=True))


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
