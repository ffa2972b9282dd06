"""CUTLASS's ptr-array kernel, which runs W8A8 GEMMs of any sizes in one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qgemm._backends.hopper import layouts, native
from qgemm._core import checks
from qgemm._core.epilogue import NO_EPILOGUE
from qgemm._core.formats import E4M3, INT8
from qgemm._core.problems import Gemm, Kernel, is_w8a8


def operands_obstacle(problem: Gemm) -> str | None:
    """Why no collective of CUTLASS's multiplies the problem's formats."""
    a, b = problem.a.format, problem.b.format
    alike = a.element is b.element and a.element in (E4M3, INT8)
    if not (alike and is_w8a8(a, b)) or a.block or b.sparse or b.prepacked:
        return "the collectives take only E4M3 by E4M3 and INT8 by INT8, without block scales"
    return None


def obstacle(problem: Gemm) -> str | None:
    """Why the kernel lacks the problem's formats or its epilogue, however it is grouped."""
    out, _, _, epilogue, _, _ = problem
    others = (epilogue.activation, epilogue.column_sums, epilogue.residual, epilogue.row_bias)
    is_plain = all(each is None for each in others) and epilogue.alpha == NO_EPILOGUE.alpha
    if not is_plain or out.dtype not in checks.FLOATS:
        return "the ptr-array kernel's epilogue has only scales, a bias and a float result"
    return operands_obstacle(problem)


def workspace(like: Tensor, count: int) -> Tensor:
    """For the pointers of `count` problems or groups."""
    return like.new_empty(native.ask("ptr_array_workspace", count), dtype=torch.uint8)


def _unsupported(problem: Gemm) -> str | None:
    if problem.groups.kind != "dense":
        return "a list's problems have no groups of their own"
    if not problem.fast_accum and problem.a.format.element is not INT8:
        return "the ptr-array kernel does not promote at every step"
    return obstacle(problem)


def _run(problems: Sequence[Gemm]) -> None:
    for element in (E4M3, INT8):
        if alike := [each for each in problems if each.a.format.element is element]:
            _launch(alike)


def _launch(problems: Sequence[Gemm]) -> None:
    rows = []
    for out, a, b, epilogue, _, _ in problems:
        codes = map(layouts.for_tma, (a.data, b.data)) if a.k else (a.data, b.data)
        rows.append((layouts.writable(out), *codes, a.scales, b.scales, epilogue.bias))
    targets, *inputs = map(list, zip(*rows, strict=True))
    native.launch("foreach_mm", targets, workspace(targets[0], len(rows)), *inputs)
    for problem, target in zip(problems, targets, strict=True):
        if target is not problem.out:
            problem.out.copy_(target)


FOREACH = Kernel(_run, _unsupported)
