"""Finds and opens a checkpoint's files, in a folder or on the hub."""

import glob
import json
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from torch import Tensor

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")  # PEFT's
POINTER = "transformers_weights"  # the key by which a config names its weights' file or index
# Files that hold the `quantization_config` where the config has none, and their `quant_method`.
_APART = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_COMPANIONS = [GENERATION_CONFIG, "*token*.json", "*processor*.json", "tekken.json", "vocab*"]
_COMPANIONS += ["merges.txt", "chat_template.*", "*.model", "*.spm", "*.tiktoken", "LICENSE*"]
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


class Source:
    """A folder, or one commit of a model on the hub, whose files come as they are asked for."""

    def __init__(self, name: str, subfolder: str = "", **hub_options: Any) -> None:
        self.name, self._subfolder, self._hub_options = name, subfolder, hub_options
        self._root = Path(name).expanduser()
        self._is_local = self._root.is_dir()
        if not self._is_local and (self._root.exists() or self._root.anchor or name[:1] == "."):
            raise FileNotFoundError(f"{name} is not a folder.")

    def fetch(self, *files: str, patterns: bool = False) -> Path:
        """A folder with those of `files` that exist."""
        if files and not self._is_local:
            names = files if patterns else map(glob.escape, files)
            wanted = [Path(glob.escape(self._subfolder), name).as_posix() for name in names]
            options: Any = self._hub_options | {"allow_patterns": wanted}
            self._root = Path(huggingface_hub.snapshot_download(self.name, **options))
            self._hub_options["revision"] = self._root.name  # a branch may move between calls
        return self._root / self._subfolder

    def config(self) -> dict[str, Any]:
        config = read_json(self.fetch(CONFIG, GENERATION_CONFIG) / CONFIG)
        for key, kind in ((POINTER, str), ("text_config", dict)):
            if not isinstance(config.get(key), kind | None):
                raise ValueError(
                    f"{CONFIG} has {key} {config[key]!r}. It must be a {kind.__name__}."
                )
        return config

    def quantization_apart(self) -> dict[str, Any] | None:
        folder = self.fetch(*_APART)
        file = next((file for file in _APART if (folder / file).exists()), None)
        return {"quant_method": _APART[file]} | read_json(folder / file) if file else None

    def adapter(self) -> dict[str, Any]:
        """The config of any PEFT adapter beside the model, or in its place."""
        path = self.fetch(CONFIG, *ADAPTER_FILES[:2]) / ADAPTER_FILES[0]
        if path.exists() and not path.with_name(ADAPTER_FILES[1]).exists():
            self.fetch(ADAPTER_FILES[2])
        return read_json(path) if path.exists() else {}

    def companions(self) -> list[Path]:
        """The files of its tokenizer and processors, and its generation config."""
        folder = self.fetch(*_COMPANIONS, patterns=True)
        return sorted(
            {file for each in _COMPANIONS for file in folder.glob(each) if file.is_file()}
        )

    def weights(
        self, config: dict[str, Any], variant: str | None = None, pickled: bool = False
    ) -> list[Path]:
        """The safetensors files. There are none if it has `pickled` ones, and may."""
        infix = f".{variant}" if variant else ""
        entries = [f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"]
        entries = [_inside(config[POINTER], CONFIG)] if config.get(POINTER) else entries
        folder = self.fetch(*entries)
        entry = next((file for file in entries if (folder / file).is_file()), None)
        if entry is None and pickled and not config.get(POINTER):
            folder = self.fetch("pytorch_model*", patterns=True)
            for index in folder.glob("pytorch_model*.json"):
                shards(index)  # whose paths must not leave the folder either
            if any(folder.glob(f"pytorch_model{infix}*.bin")):
                return []
        if entry is None:
            raise FileNotFoundError(f"{self.name} has no {' or '.join(entries)}.")
        files = shards(folder / entry) if entry.endswith(".json") else [entry]
        if files != [entry] and not isinstance(read_json(folder / entry).get("metadata"), dict):
            raise ValueError(f"{folder / entry} has no metadata. transformers needs at least {{}}.")
        folder = self.fetch(*files)
        return [folder / file for file in files]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}. It must hold a JSON object.")
    return content


def shards(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    files = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not files or not all(isinstance(file, str) for file in files):
        raise ValueError(f"{index} has no weight_map that names each tensor's file.")
    return sorted({_inside(file, index) for file in set(files)})


def read_tensors(files: Iterable[Path | str]) -> dict[str, Tensor]:
    """Every tensor, mapped from its file: it takes memory only once it is read."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            more = safetensors.torch.load_file(file)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{file} is cut short or damaged: {error}") from error
        for key in sorted(more.keys() & tensors.keys()):
            check_same(file, key, more[key], tensors[key])
        tensors |= more
    return tensors


def check_same(file: Path | str, key: str, *pair: Tensor) -> None:
    if not torch.equal(*(tensor.flatten().view(torch.uint8) for tensor in pair)):
        raise ValueError(f"{file} has {key}, which another file has with other values.")


def _inside(file: str, named_in: Path | str) -> str:
    """Links may lead anywhere, as those in the hub's cache do."""
    path = PureWindowsPath(file)  # it knows both separators
    if path.anchor or ".." in path.parts:
        raise ValueError(f"{named_in} names the file {file}. It must be inside the model's folder.")
    return file
