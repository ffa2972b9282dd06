"""Finds a model's linear layers and stacked experts, and swaps them for others."""

from qgemm._convert.find import Site, find_layers, log_exemptions
from qgemm._convert.swap import Model, swap_layers

__all__ = ["Model", "Site", "find_layers", "log_exemptions", "swap_layers"]
