"""Reads and writes quantized checkpoints. Each family of them has a module, and a line here."""

import re
from collections.abc import Callable
from typing import Any

from qgemm._checkpoints import auto_round, awq, compressed_tensors, fp8, gpt_oss, gptq, modelopt
from qgemm._checkpoints.files import (
    ADAPTER_FILES,
    CONFIG,
    GENERATION_CONFIG,
    HUB_OPTIONS,
    POINTER,
    Source,
    read_tensors,
)
from qgemm._checkpoints.layers import (
    Outline,
    build_experts,
    build_linear,
    check_orders,
    float_experts,
    values,
)
from qgemm._checkpoints.layout import Placed, is_packed, lay_out
from qgemm._checkpoints.publish import write
from qgemm._checkpoints.reader import LayerScheme, Reader, require
from qgemm._checkpoints.tensors import Matrix, State, Stored, by_layer, check_values

__all__ = ["ADAPTER_FILES", "CONFIG", "GENERATION_CONFIG", "HUB_OPTIONS", "POINTER", "Source"]
__all__ += ["LayerScheme", "Matrix", "Outline", "Placed", "Reader", "State", "Stored"]
__all__ += ["build_experts", "build_linear", "by_layer", "check_orders", "check_values"]
__all__ += ["float_experts", "is_packed", "lay_out", "read_tensors", "take_reader", "values"]
__all__ += ["write"]

_FAMILIES = (compressed_tensors, fp8, gpt_oss, gptq, awq, auto_round, modelopt)
READERS: dict[str, Callable[[dict[str, Any]], Reader]] = {
    method: family.read for family in _FAMILIES for method in family.METHODS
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
        if "quant_algo" in (quantization.get("quantization") or quantization):
            quantization.setdefault("quant_method", modelopt.METHODS[0])
        require(quantization, "quant_method", *READERS)
        require(config, "expert_dtype", None, "fp8")
        require(quantization, "scale_fmt", None, "float", "ue8m0")
        reader = READERS[quantization["quant_method"]](quantization)
        reader.kept |= {key: quantization[key] for key in _KEPT if quantization.get(key)}
        return reader
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"quantization_config in config.json is malformed: {error!r}") from error
