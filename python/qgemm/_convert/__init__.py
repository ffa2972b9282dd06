"""Finds a model's linear layers and stacked experts, and swaps them for others."""

from qgemm._convert.find import SKIPPED, Site, find_layers, log_exemptions
from qgemm._convert.swap import Model, skip_patterns, swap_layers

__all__ = [
    "SKIPPED",
    "Model",
    "Site",
    "find_layers",
    "log_exemptions",
    "skip_patterns",
    "swap_layers",
]
