"""Loads and saves the models of transformers. Importing this registers qgemm's quantizer there."""

from qgemm._integrations.transformers.converting import convert
from qgemm._integrations.transformers.loading import load
from qgemm._integrations.transformers.quantizer import QGemmConfig
from qgemm._integrations.transformers.saving import save, save_as_method

__all__ = ["QGemmConfig", "convert", "load", "save", "save_as_method"]
