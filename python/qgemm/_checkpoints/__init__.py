"""Reads and writes quantized checkpoints. Each family of them has a module, and a line here."""

import re
from collections.abc import Callable
from typing import Any

from qgemm._checkpoints import compressed_tensors, fp8, gpt_oss
from qgemm._checkpoints.files import GENERATION_CONFIG, HUB_OPTIONS, POINTER, Source, read_tensors
from qgemm._checkpoints.layers import Outline, build_experts, build_linear, float_experts, values
from qgemm._checkpoints.layout import Placed, lay_out
from qgemm._checkpoints.publish import write
from qgemm._checkpoints.reader import Reader, require
from qgemm._checkpoints.tensors import Entries, State, Stored, by_layer

__all__ = ["GENERATION_CONFIG", "HUB_OPTIONS", "POINTER", "Source", "read_tensors", "take_reader"]
__all__ += ["Entries", "Outline", "Placed", "Reader", "State", "Stored", "by_layer", "lay_out"]
__all__ += ["build_experts", "build_linear", "float_experts", "values", "write"]

READERS: dict[str, Callable[[dict[str, Any]], Reader]] = {
    family.METHOD: family.read for family in (compressed_tensors, fp8, gpt_oss)
}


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
        return READERS[quantization["quant_method"]](quantization)
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"quantization_config in config.json is malformed: {error!r}") from error
