"""`addmm`, as a float32 matrix product."""

import torch
from torch import Tensor

from qgemm import _trace
from qgemm._backends.reference.strips import strips


def addmm(out: Tensor, bias: Tensor, mat1: Tensor, mat2: Tensor, beta: float, alpha: float) -> None:
    _trace.kernel("torch.mm in float32, then alpha and the bias")
    (m, k), n = mat1.shape, mat2.shape[1]
    for columns in strips(n, k):
        right = mat2[:, columns].float()
        for rows in strips(m, max(right.shape)):
            left = mat1[rows].float()
            # Autocast leaves a call with `out` alone; it would round this one to 16 bits.
            values = torch.mm(left, right, out=left.new_empty(len(left), right.shape[1]))
            values *= alpha
            if beta != 0:
                values += bias[rows, columns].float() * beta
            out[rows, columns] = values
