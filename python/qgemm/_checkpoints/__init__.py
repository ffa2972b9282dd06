"""Reads and writes quantized checkpoints. Each family of them has a module, and a line here."""

import re
from collections.abc import Callable
from typing import Any

from qgemm._checkpoints import (
    auto_round,
    awq,
    compressed_tensors,
    fp8,
    gpt_oss,
    gptq,
    modelopt,
    quark,
)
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
    empty_linear,
    expert_states,
    float_experts,
    matrices,
    quantized,
    values,
)
from qgemm._checkpoints.layout import CONV1D_TRANSPOSED, Placed, is_packed, lay_out
from qgemm._checkpoints.publish import write
from qgemm._checkpoints.reader import LayerScheme, Reader, first_fit, is_own, require
from qgemm._checkpoints.stacks import Stack, float_matrices, quantized_matrices
from qgemm._checkpoints.streaming import Stream
from qgemm._checkpoints.tensors import Matrix, State, Stored, by_layer, check_values
from qgemm._core.formats import SCHEMES

__all__ = ["ADAPTER_FILES", "CONFIG", "CONV1D_TRANSPOSED", "GENERATION_CONFIG", "HUB_OPTIONS"]
__all__ += ["POINTER", "LayerScheme", "Matrix", "Outline", "Placed", "Reader", "Source", "Stack"]
__all__ += ["State", "Stored", "Stream", "build_experts", "build_linear", "by_layer"]
__all__ += ["check_orders", "check_values", "empty_linear", "expert_states", "first_fit"]
__all__ += ["float_experts", "float_matrices", "is_packed", "lay_out", "matrices", "quantized"]
__all__ += ["quantized_matrices", "read_tensors", "take_quantization", "take_reader"]
__all__ += ["ROUNDED_EXPERTS", "values", "write"]

_FAMILIES = (compressed_tensors, fp8, gpt_oss, gptq, awq, auto_round, modelopt, quark)
READERS: dict[str, Callable[[dict[str, Any]], Reader]] = {
    method: family.read for family in _FAMILIES for method in family.METHODS
}
# qgemm's own key: the formats of the experts that are saved as their values.
ROUNDED_EXPERTS = "rounded_experts"
_KEPT = ("kv_cache_scheme", "scale_fmt", compressed_tensors.ATTENTION_GROUPS)


def take_quantization(config: dict[str, Any]) -> Any:
    """Remove the quantization from a model's config, and return it."""
    sections = [config, config.get("text_config") or {}]
    keys = ("quantization_config", "compression_config")
    found = [section.pop(key, None) for section in sections for key in keys]
    return next(filter(None, found), None)


def take_reader(config: dict[str, Any]) -> Reader | None:
    """The same, but return its reader. None is 16 bits."""
    if (quantization := take_quantization(config)) is None:
        return None
    try:
        if "quant_algo" in (quantization.get("quantization") or quantization):
            quantization.setdefault("quant_method", modelopt.METHODS[0])
        require(quantization, "quant_method", *READERS)
        quantization.setdefault("expert_dtype", config.get("expert_dtype"))
        require(quantization, "expert_dtype", None, "fp8", "fp4")
        require(quantization, "scale_fmt", None, "float", "ue8m0")
        reader = READERS[quantization["quant_method"]](quantization)
        reader.kept |= {key: quantization[key] for key in _KEPT if quantization.get(key)}
        reader.is_own = is_own(quantization)
        rounded = quantization.get(ROUNDED_EXPERTS) or {}
        for name in rounded:
            require(rounded, name, *SCHEMES, within=f"{ROUNDED_EXPERTS}.")
        reader.targets |= {name: LayerScheme(format) for name, format in rounded.items()}
        reader.rounded_experts = list(rounded)
        return reader
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"quantization_config in config.json is malformed: {error!r}") from error
