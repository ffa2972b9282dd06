"""Opens a checkpoint, quantized or not, with qgemm's quantizer in place of any that it names."""

from collections.abc import Iterable
from typing import Any

import torch
import transformers

from qgemm._checkpoints import (
    HUB_OPTIONS,
    Source,
    read_tensors,
    take_reader,
)
from qgemm._core.checks import FLOATS
from qgemm._integrations.transformers.names import Names
from qgemm._integrations.transformers.quantizer import QGemmConfig, Request

_MODEL_OPTIONS = ("dtype", "torch_dtype")  # a config would take these too


def load(
    name: str, format: str | None, device: Any, skip: Iterable[str] | None, **options: Any
) -> Any:
    quantization = QGemmConfig("fp8" if format is None else format, () if skip is None else skip)
    if "device_map" not in options:
        device = _present(device)  # before a download
    elif device is not None:
        raise ValueError(f"device is {device!r}, beside a device_map. Give only one of them.")
    where = {key: options.pop(key) for key in (*HUB_OPTIONS, "subfolder") if key in options}
    source = Source(name, **where)
    settings = source.config()
    if reader := take_reader(settings):
        reader = reader if format is None else reader.loaded_as(format, name)
    elif skip is None:
        quantization.skip = QGemmConfig().skip
    model_class = _model_class(settings)
    paths = source.weights(settings)
    tensors = read_tensors(paths)
    for_model = {key: options.pop(key) for key in _MODEL_OPTIONS if key in options}
    try:
        # JSON has no infinity, so transformers tags it. Mamba's configs hold one.
        settings = model_class.config_class._decode_special_floats(settings)
        config, options = model_class.config_class.from_dict(
            settings, return_unused_kwargs=True, **options
        )
        Names.of(model_class, config)
    except Exception as error:  # a model's own code may fail in any way on a bad value
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(f"config.json does not make a {model_class.__name__}. {cause}") from error
    dtypes = (config.dtype, *(t.dtype for key, t in tensors.items() if key.endswith(".weight")))
    config.dtype = next((dtype for dtype in dtypes if dtype in FLOATS), torch.bfloat16)

    quantization._request = Request(reader, device)
    options |= for_model | {"config": config, "quantization_config": quantization}
    result = model_class.from_pretrained(source.fetch(), **options)
    model = result[0] if options.get("output_loading_info") else result
    model.name_or_path = model.config.name_or_path = name
    if device is not None:
        model.to(device)
    return result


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


def _model_class(settings: dict[str, Any]) -> Any:
    names = settings.get("architectures")
    first = names[0] if isinstance(names, list) and names else None
    found = getattr(transformers, str(first), None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ValueError(
            f"config.json has architectures {names!r}. It must list a model class of "
            f"transformers {transformers.__version__}: qgemm runs no code from a checkpoint."
        )
    return found
