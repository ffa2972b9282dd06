"""Copies of tensors whose strides the kernels cannot follow."""

import math

import torch
from torch import Tensor

from qgemm._core.sizes import ALIGNMENT, aligned

UNALIGNED_WEIGHTS = "the weights' rows are not dense runs of K that start on 16 bytes"

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def readable(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 or matrix.shape[1] == 1 else matrix.contiguous()


def writable(matrix: Tensor) -> Tensor:
    """`matrix`, or a stand-in for the caller to copy back."""
    if matrix.is_contiguous():
        return matrix
    (rows, columns), (pitch, step) = matrix.shape, matrix.stride()
    if (step == 1 or columns == 1) and (rows == 1 or pitch >= columns):
        return matrix
    return matrix.new_empty(matrix.shape)


def suits_tma(codes: Tensor) -> bool:
    """Whether the rows of a matrix, or of a stack in order, are dense and start where TMA can."""
    if codes.is_contiguous() and not (codes.shape[-1] | codes.data_ptr()) % ALIGNMENT:
        return True
    (*count, rows, k), (*stride, pitch, step) = codes.shape, codes.stride()
    size = rows * pitch if rows > 1 else k
    if count and count[0] > 1 and (stride[0] < size or stride[0] % ALIGNMENT):
        return False
    return (
        (step == 1 or k == 1)
        and (rows == 1 or (pitch >= k and pitch * codes.itemsize % ALIGNMENT == 0))
        and codes.data_ptr() % ALIGNMENT == 0
    )


def for_tma(codes: Tensor) -> Tensor:
    if suits_tma(codes):
        return codes
    (rows, k), (pitch, step), size = codes.shape, codes.stride(), codes.itemsize
    copy = codes.new_empty_strided((rows, k), (aligned(k, size), 1))
    if step != 1:
        return copy.copy_(codes)
    # torch copies strided tensors an element at a time, so wider elements are faster.
    width = math.gcd(8, k * size, pitch * size, codes.storage_offset() * size, codes.data_ptr())
    copy.view(_WORDS[width]).copy_(codes.view(_WORDS[width]))
    return copy


def for_packets(matrix: Tensor) -> Tensor:
    """16-bit `matrix`, whose rows are a multiple of 16 bytes long, with each starting on 16."""
    pitch, step = matrix.stride()
    if step == 1 and (matrix.data_ptr() | 2 * pitch) % ALIGNMENT == 0:
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)
