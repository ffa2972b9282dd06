"""Hands a GEMM to the kernel for its group layout."""

from qgemm._backends.triton import formats
from qgemm._backends.triton.gemm import addmm, batched, dense, grouped, operands
from qgemm._backends.triton.gemm.wgrad import launcher as wgrad
from qgemm._core.problems import Gemm

_BY_LAYOUT = {
    "dense": dense.run,
    "offsets": grouped.run,
    "problem_sizes": grouped.run,
    "along_k": wgrad.run,
    "batched": batched.run,
    "masked": batched.run,
}


def gemm(problem: Gemm) -> None:
    (addmm.run if addmm.takes(problem) else _BY_LAYOUT[problem.groups.kind])(problem)


def unsupported(problem: Gemm) -> str | None:
    _, a, b, epilogue, groups, _ = problem
    if b.zero_points is not None and b.k > operands.LONGEST_BLOCK:
        return "Triton takes zero points of rows up to 2^30 long"
    if (epilogue.alpha != 1 or epilogue.beta != 1) and not addmm.takes(problem):
        return "Triton has alpha and beta only for addmm"
    if groups.kind == "along_k" and ((a.format.groups and a.format.block) or a.format.global_scale):
        return f"Triton has no weight gradient in {a.format.name}"
    whole_epilogue = groups.kind in ("dense", "batched")
    if not whole_epilogue and (epilogue.activation or epilogue.column_sums is not None):
        return "Triton's grouped GEMMs have no activation and no zero points"
    return formats.unreadable(a.format) or formats.unreadable(b.format)
