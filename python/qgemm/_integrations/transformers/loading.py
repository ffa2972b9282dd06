"""Opens a checkpoint, quantized or not, with qgemm's quantizer in place of any that it names."""

import importlib.util
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from qgemm._checkpoints import (
    ADAPTER_FILES,
    CONFIG,
    HUB_OPTIONS,
    Reader,
    Source,
    read_tensors,
    take_quantization,
    take_reader,
)
from qgemm._convert import Formats
from qgemm._core.checks import FLOATS
from qgemm._integrations.transformers.names import Names
from qgemm._integrations.transformers.quantizer import QGemmConfig, Request

_DTYPES = ("dtype", "torch_dtype")  # options of the model, which its config would take too
_PLACING = ("device_map", "tp_plan", "tp_size", "distributed_config")
_QUANTIZED = (".qweight", "weight_scale", "weight_scale_inv", ".k_scale")  # the ends of keys
_LAYER_COUNT = re.compile(r"(\w+_)?(layers?|depth|blocks)")
_SHARED_LAYERS = 1000  # so many may be built, in seconds, even if the files have fewer tensors


def load(
    name: str, format: Formats | None, device: Any, skip: Iterable[str] | None, **options: Any
) -> Any:
    quantization = QGemmConfig("fp8" if format is None else format, () if skip is None else skip)
    quantization.fuse = options.pop("fuse", False)
    if options.get("quantization_config") is not None:
        raise ValueError("quantization_config is given. Pass its format and skip in its place.")
    if not any(options.get(key) is not None for key in _PLACING):
        device = _present(device)  # before a download
    elif device is not None:
        other = next(key for key in _PLACING if options.get(key) is not None)
        raise ValueError(f"device is {device!r}, beside a {other}. Give only one of them.")
    where = {key: options.pop(key) for key in (*HUB_OPTIONS, "subfolder") if key in options}
    wants_report, source = options.pop("output_loading_info", False), Source(name, **where)
    adapter, folder = source.adapter(), source.fetch()
    if adapter and importlib.util.find_spec("peft") is None:
        raise ImportError(f"{name} holds a PEFT adapter. To apply it, pip install peft.")
    if is_apart := adapter and not (folder / CONFIG).exists():
        where = {key: where[key] for key in where.keys() - {"revision", "subfolder"}}
        source = Source(str(adapter.get("base_model_name_or_path")), **where)

    def as_asked(reader: Reader) -> Reader:
        return reader.loaded_as(format, source.name) if format and reader.targets else reader

    settings, reader, files = open_checkpoint(source, as_asked, options.get("variant"))
    model_class, reader = model_class_of(settings), reader and as_asked(reader)
    if skip is None and not (reader and reader.targets):
        quantization.skip = QGemmConfig().skip
    if adapter and any(".experts." in key for key in read_tensors(folder.glob(ADAPTER_FILES[1]))):
        quantization.skip += ("experts",)  # PEFT adapts only float ones
    quantization._request = Request(reader, device)
    options = configured(model_class, settings, read_tensors(files), options)
    options |= {"quantization_config": quantization, "output_loading_info": True}
    model, report = model_class.from_pretrained(source.fetch(), **options)

    if is_apart:
        report = model.load_adapter(str(folder)).to_dict()
    if adapter and (odd := [*report["missing_keys"], *report["unexpected_keys"]]):
        raise ValueError(f"The adapter in {name} does not fit the model, at {min(odd)}.")
    model.name_or_path = model.config.name_or_path = source.name
    model = model if device is None else model.to(device)
    return (model, report) if wants_report else model


def open_checkpoint(
    source: Source, check: Callable[[Reader], object], variant: str | None = None
) -> tuple[dict[str, Any], Reader | None, list[Path]]:
    """Its config less the quantization, the reader of that, and its safetensors files.

    What `check` or the config can refuse is refused before the weights are downloaded.
    """
    settings = source.config()
    reader, _ = take_reader(settings), model_class_of(settings)
    if reader:
        check(reader)
    files = source.weights(settings, variant, pickled=not (reader and reader.targets))
    # Folders of float weights often keep such a file from the model that they were made of.
    keys = (key for file in files for key in read_tensors([file]))
    if reader is None and any(key.endswith(_QUANTIZED) for key in keys):
        reader = take_reader({"quantization_config": source.quantization_apart()})
        if reader:
            check(reader)
    return settings, reader, files


def configured(
    model_class: Any,
    settings: dict[str, Any],
    tensors: dict[str, torch.Tensor],
    options: dict[str, Any],
) -> dict[str, Any]:
    """`options`, with a `config` in place of those that change it."""
    if isinstance(given := options.pop("config", None), transformers.PreTrainedConfig):
        options.setdefault("attn_implementation", given._attn_implementation)
        take_quantization(settings := given.to_dict())  # the files' own describes them
    elif given is not None:
        take_quantization(settings := Source(os.fspath(given)).config())
    _check_depth(settings, len(tensors))
    for_model = {key: options.pop(key) for key in _DTYPES if key in options}
    # One class serves several types of model, whose files name their tensors differently.
    name, kind = str(settings.get("model_type")), model_class.config_class
    if MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(name) == model_class.__name__:
        kind = kind if (own := transformers.CONFIG_MAPPING[name]).sub_configs else own
    try:
        # JSON has no infinity, so transformers tags it. Mamba's configs hold one.
        settings = kind._decode_special_floats(settings)
        config, rest = kind.from_dict(settings, return_unused_kwargs=True, **options)
        Names.of(model_class, config)
    except Exception as error:  # a model's own code may fail in any way on a bad value
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(f"config.json does not make a {model_class.__name__}. {cause}") from error
    dtypes = (config.dtype, *(t.dtype for key, t in tensors.items() if key.endswith(".weight")))
    config.dtype = next((dtype for dtype in dtypes if dtype in FLOATS), torch.bfloat16)
    return {**rest, **for_model, "config": config}


def _check_depth(settings: dict[str, Any], tensors: int) -> None:
    """Even on the meta device, each layer takes time and memory to build."""
    for key, value in settings.items():
        is_count = isinstance(value, int) and _LAYER_COUNT.fullmatch(key)
        if is_count and value > max(tensors, _SHARED_LAYERS):
            raise ValueError(
                f"config.json has {key} {value}, but the files have {tensors} tensors."
            )
        if isinstance(value, dict):
            _check_depth(value, tensors)


def _present(device: torch.device | str | int | None) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    # A build of torch without the device's backend raises either of the first two.
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"device is {device!r}. It must be one device of this machine, such as 'cpu' or "
            f"'cuda:0'. torch says: {cause}"
        ) from error


def model_class_of(settings: dict[str, Any]) -> Any:
    names = settings.get("architectures")
    first = names[0] if isinstance(names, list) and names else None
    if str(first).endswith("ForCausalLM") and not hasattr(transformers, str(first)):
        first = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(settings.get("model_type")))
    found = getattr(transformers, str(first), None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ValueError(
            f"config.json has architectures {names!r}. It must list a model class of "
            f"transformers {transformers.__version__}: qgemm runs no code from a checkpoint."
        )
    return found
