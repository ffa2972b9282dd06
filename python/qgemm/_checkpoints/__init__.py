"""Reads and writes quantized checkpoints. Each family of them has a module, and a line here."""

import re
from collections.abc import Callable
from typing import Any

from qgemm._checkpoints import compressed_tensors, fp8, gpt_oss
from qgemm._checkpoints.files import (
    ADAPTER_FILES,
    CONFIG,
    GENERATION_CONFIG,
    HUB_OPTIONS,
    POINTER,
    Source,
    read_tensors,
)
from qgemm._checkpoints.layers import Outline, build_experts, build_linear, float_experts, values
from qgemm._checkpoints.layout import Placed, lay_out
from qgemm._checkpoints.publish import write
from qgemm._checkpoints.reader import LayerScheme, Reader, require
from qgemm._checkpoints.tensors import Entries, State, Stored, by_layer, check_values

__all__ = ["GENERATION_CONFIG", "HUB_OPTIONS", "POINTER", "Source", "read_tensors", "take_reader"]
__all__ += [
    "Entries",
    "LayerScheme",
    "Outline",
    "Placed",
    "Reader",
    "State",
    "Stored",
    "by_layer",
    "lay_out",
]
__all__ += [
    "ADAPTER_FILES",
    "CONFIG",
    "build_experts",
    "build_linear",
    "check_values",
    "float_experts",
    "values",
    "write",
]

READERS: dict[str, Callable[[dict[str, Any]], Reader]] = {
    family.METHOD: family.read for family in (compressed_tensors, fp8, gpt_oss)
}
_KEPT = ("kv_cache_scheme", "scale_fmt")


def take_reader(config: dict[str, Any]) -> Reader | None:
    """Remove the quantization from a model's config, and return its reader. None is 16 bits."""
    sections = [config, config.get("text_config") or {}]
    keys = ("quantization_config", "compression_config")
    found = [section.pop(key, None) for section in sections for key in keys]
    quantization = next(filter(None, found), None)
    if quantization is None:
        return None
    try:
        require(quantization, "quant_method", *READERS)
        require(config, "expert_dtype", None, "fp8")
        require(quantization, "scale_fmt", None, "float", "ue8m0")
        reader = READERS[quantization["quant_method"]](quantization)
        reader.kept = {key: quantization[key] for key in _KEPT if quantization.get(key)}
        return reader
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"quantization_config in config.json is malformed: {error!r}") from error
