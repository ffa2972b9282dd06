"""`addmm` of square 16-bit matrices, each row-major ("n") or column-major ("t")."""

import torch

import qgemm
from contest import Contest, Runs
from problems import gaussian, least_microseconds
from qgemm._cli import timing

TOLERANCE = 2**-7  # of the norm: two roundings to bf16


def contest(size: int, dtype_name: str, layouts: str) -> Contest:
    dtype = getattr(torch, dtype_name)
    matrices = (gaussian(size, size, dtype=dtype) for _ in range(2))
    a, b = (m.t() if layout == "t" else m for m, layout in zip(matrices, layouts, strict=True))
    bias = gaussian(size, dtype=dtype) * size**0.5  # as large as the GEMM, so that it is checked
    copies = [b.clone() for _ in range(timing.copies_for(b))]
    runs: Runs = {
        "qgemm": lambda copy: qgemm.addmm(bias, a, copies[copy]),
        "torch": lambda copy: torch.addmm(bias, a, copies[copy]),
    }
    expected = a.float() @ b.float() + bias
    floor = least_microseconds(2 * size**3, 3 * a.nbytes, bits=16)
    return Contest(f"{size} {dtype_name} {layouts}", floor, runs, expected, len(copies), TOLERANCE)
