"""`addmm`, as a GEMM. There is one way to do it here, whichever kernel is asked for."""

import torch

from qgemm._backends.reference.gemm import gemm
from qgemm._core.problems import Addmm


def addmm(problem: Addmm) -> None:
    out = problem.gemm.out
    if out.itemsize > 1:
        gemm(problem.gemm)
        return
    values, largest = torch.empty_like(out, dtype=torch.float32), torch.finfo(out.dtype).max
    gemm(problem.gemm._replace(out=values))
    out.copy_(values.clamp_(-largest, largest))
