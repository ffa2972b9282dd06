"""Copies of tensors whose strides the kernels cannot follow."""

import torch
from torch import Tensor

TMA_ALIGNMENT = 16  # bytes


def has_dense_rows(matrix: Tensor) -> bool:
    return matrix.stride(1) == 1 or matrix.shape[1] == 1


def readable(matrix: Tensor) -> Tensor:
    return matrix if has_dense_rows(matrix) else matrix.contiguous()


def writable(matrix: Tensor) -> Tensor:
    """`matrix`, or a stand-in for the caller to copy back."""
    (rows, columns), pitch = matrix.shape, matrix.stride(0)
    if has_dense_rows(matrix) and (rows == 1 or pitch >= columns):
        return matrix
    return matrix.new_empty(matrix.shape)


def for_tma(codes: Tensor, k_axis: int) -> Tensor:
    """`codes` with K dense, and each run of K on a boundary that TMA can start from."""
    k, lines = codes.shape[k_axis], codes.shape[1 - k_axis]
    step, pitch = codes.stride(k_axis), codes.stride(1 - k_axis)
    if (
        (step == 1 or k == 1)
        and (lines == 1 or (pitch >= k and pitch % TMA_ALIGNMENT == 0))
        and codes.data_ptr() % TMA_ALIGNMENT == 0
    ):
        return codes
    pitch = k + -k % TMA_ALIGNMENT
    strides = (pitch, 1) if k_axis else (1, pitch)
    copy = torch.empty_strided(codes.shape, strides, dtype=codes.dtype, device=codes.device)
    return copy.copy_(codes)
