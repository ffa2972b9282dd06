"""Checks and canonical forms for the epilogue's arguments, shared by the products."""

import torch
from torch import Tensor

from qgemm._ops import checks

ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")


def float32(scales: Tensor) -> Tensor:
    return scales if scales.dtype == torch.float32 else scales.float()


def vector(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 1 else tensor.reshape(-1)


def addend(name: str, bias: Tensor) -> Tensor:
    """`bias`, in a dtype that kernels read."""
    if not bias.is_floating_point():
        raise ValueError(f"{name} has dtype {bias.dtype}. It must be a floating-point dtype.")
    return bias if bias.dtype in checks.FLOATS else bias.float()


def bias_vector(bias: Tensor | None, n: int) -> Tensor | None:
    return None if bias is None else _per_column("bias", addend("bias", bias), n)


def column_sums(name: str, sums: Tensor, n: int) -> Tensor:
    checks.dtype(name, sums, checks.INT32)
    return _per_column(name, sums, n)


def _per_column(name: str, tensor: Tensor, n: int) -> Tensor:
    if tensor.shape not in ((n,), (1, n)):
        raise checks.bad_shape(name, tensor, f"shape ({n},) or (1, {n}): one for each channel")
    return vector(tensor)
