"""`qgemm.backend("cutlass")`: W8A8 GEMMs on CUTLASS's collectives. Hopper's own take the rest."""

from qgemm._backends import hopper
from qgemm._backends.hopper import grouped, native, ptr_array
from qgemm._core import invariance, trace
from qgemm._core.problems import Gemm, Kernel
from qgemm._core.sizes import ALIGNMENT

_OWN = hopper.KERNELS[Gemm]
_GROUPED = ("offsets", "problem_sizes")


def _unsupported(problem: Gemm) -> str | None:
    if problem.groups.kind in _GROUPED:
        return ptr_array.obstacle(problem) or _OWN.unsupported(problem)
    if problem.groups.kind not in ("dense", "batched"):
        return "no collective takes masked groups, or groups along K"
    return ptr_array.operands_obstacle(problem) or _OWN.unsupported(problem)


def _run(problem: Gemm) -> None:
    if problem.groups.kind in _GROUPED:
        grouped.run_groups(problem, own_kernel=False)
    elif FOREACH.unsupported(problem) is None and not _suits_dense_collective(problem):
        FOREACH.run([problem])
    else:
        _run_dense_collective(problem)


def _suits_dense_collective(problem: Gemm) -> bool:
    """Of a problem that the ptr-array kernel could run too."""
    out, a, b, epilogue, _, _ = problem
    vectors = [each for each in (a.scales, b.scales, epilogue.bias) if each is not None]
    rows = out.data_ptr() | out.stride(0) * out.itemsize | out.shape[1] * out.itemsize
    return (
        rows % ALIGNMENT == 0
        and all(each.stride(0) <= 1 for each in vectors)
        and (epilogue.bias is None or epilogue.bias.dtype == out.dtype)
        and not invariance.is_on()
    )


def _run_dense_collective(problem: Gemm) -> None:
    """Only the planner knows whether a tree has the epilogue. If none has, it picks as usual."""
    native.op("prefer_collectives")(True)
    try:
        _OWN.run(problem)
    finally:
        native.op("prefer_collectives")(False)
    if (calls := trace.state.calls) and not calls[-1].kernels[-1].startswith("cutlass_gemm"):
        calls[-1].backend = "hopper"
        calls[-1].reason = "no collective has this epilogue, in these dtypes and layouts"


FOREACH = ptr_array.FOREACH
KERNELS = {Gemm: Kernel(_run, _unsupported)}
