"""Finds a model's linear layers and stacked experts, and swaps them for others."""

from qgemm._convert.find import Site, find_layers, log_exemptions
from qgemm._convert.swap import AFTER_QUANTIZING, Model, swap_layers

__all__ = ["AFTER_QUANTIZING", "Model", "Site", "find_layers", "log_exemptions", "swap_layers"]
