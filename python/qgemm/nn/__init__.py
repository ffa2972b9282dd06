"""Quantized layers, and the function that puts them into a model."""

from qgemm.nn._experts import Experts
from qgemm.nn._linear import Linear
from qgemm.nn._swap import quantize_model

__all__ = ["Experts", "Linear", "quantize_model"]
