"""Checks and canonical forms for the epilogue's arguments, shared by the products."""

import torch
from torch import Tensor

from qgemm._ops import checks

ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")


def float32(scales: Tensor) -> Tensor:
    return scales if scales.dtype == torch.float32 else scales.float()


def vector(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 1 else tensor.reshape(-1)


def bias_vector(bias: Tensor | None, n: int) -> Tensor | None:
    if bias is None:
        return None
    if not bias.is_floating_point():
        raise ValueError(f"bias has dtype {bias.dtype}. It must be a floating-point dtype.")
    bias = _per_column("bias", bias, n)
    return bias if bias.dtype in checks.FLOATS else bias.float()


def column_sums(name: str, sums: Tensor, n: int) -> Tensor:
    checks.dtype(name, sums, checks.INT32)
    return _per_column(name, sums, n)


def _per_column(name: str, tensor: Tensor, n: int) -> Tensor:
    if tensor.shape not in ((n,), (1, n)):
        raise checks.bad_shape(name, tensor, f"shape ({n},) or (1, {n}): one for each channel")
    return vector(tensor)
