"""Copies of tensors whose strides the kernels cannot follow."""

import torch
from torch import Tensor

from qgemm._backends.protocol import ALIGNMENT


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


def suits_tma(codes: Tensor, k_axis: int) -> bool:
    """Whether K is dense, and each run of K lies on a boundary that TMA can start from."""
    k, lines = codes.shape[k_axis], codes.shape[1 - k_axis]
    step, pitch = codes.stride(k_axis), codes.stride(1 - k_axis)
    return (
        (step == 1 or k == 1)
        and (lines == 1 or (pitch >= k and pitch * codes.element_size() % ALIGNMENT == 0))
        and codes.data_ptr() % ALIGNMENT == 0
    )


def stack_suits_tma(weights: Tensor) -> bool:
    """The same for [E, N, K], whose matrices must also follow one another."""
    (count, n, k), (stride, pitch, _) = weights.shape, weights.stride()
    size = n * pitch if n > 1 else k
    in_order = count == 1 or (stride >= size and stride % ALIGNMENT == 0)
    return in_order and suits_tma(weights[0], k_axis=1)


def for_tma(codes: Tensor, k_axis: int) -> Tensor:
    if suits_tma(codes, k_axis):
        return codes
    k = codes.shape[k_axis]
    pitch = k + -k % ALIGNMENT
    strides = (pitch, 1) if k_axis else (1, pitch)
    copy = torch.empty_strided(codes.shape, strides, dtype=codes.dtype, device=codes.device)
    return copy.copy_(codes)


def for_packets(matrix: Tensor) -> Tensor:
    """16-bit `matrix`, whose rows are a multiple of 16 bytes long, with each starting on 16."""
    aligned = (matrix.data_ptr() | 2 * matrix.stride(0)) % 16 == 0
    if aligned and matrix.stride(1) == 1:
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)
