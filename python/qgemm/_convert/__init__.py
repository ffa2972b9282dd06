"""Finds a model's linear layers and stacked experts, and swaps them for others."""

from qgemm._convert.counting import count_quantized_weights
from qgemm._convert.describing import METHOD, describe_layers
from qgemm._convert.find import SKIPPED, Site, find_layers, log_exemptions
from qgemm._convert.formats import Formats, format_of, format_patterns
from qgemm._convert.fusing import fuse_layers
from qgemm._convert.models import choose_layers, dequantize_layers, quantize_layers
from qgemm._convert.swap import Model, replace_layer, skip_patterns, swap_layers
from qgemm._convert.wrappers import offloading_hook

__all__ = [
    "METHOD",
    "SKIPPED",
    "Formats",
    "Model",
    "Site",
    "choose_layers",
    "count_quantized_weights",
    "dequantize_layers",
    "describe_layers",
    "find_layers",
    "format_of",
    "format_patterns",
    "fuse_layers",
    "log_exemptions",
    "offloading_hook",
    "quantize_layers",
    "replace_layer",
    "skip_patterns",
    "swap_layers",
]
