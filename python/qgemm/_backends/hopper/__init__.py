"""The Hopper backend: brings tensors to the layouts that the native kernels read, and runs them."""

from qgemm._backends.hopper import dense, grouped, mixed, ptr_array, quantize, router, wgrad
from qgemm._core.problems import Gemm, Kernel, Moe, Quantize, Router, is_w8a8


def _gemm(problem: Gemm) -> Kernel:
    if problem.groups.kind == "along_k":
        return wgrad.GEMM
    if problem.groups.kind != "dense":
        has_batch_axis = problem.groups.kind in ("batched", "masked")
        return grouped.BATCHED_GEMM if has_batch_axis else grouped.GEMM
    if problem.b.format.sparse:
        return dense.SPARSE_GEMM
    a, b = problem.a.format, problem.b.format
    return dense.GEMM if is_w8a8(a, b) and not b.prepacked else mixed.GEMM


def _moe(problem: Moe) -> Kernel:
    format = problem.w13.format
    return mixed.MOE if format.prepacked or format.is_mx else grouped.MOE


def _quantize(problem: Quantize) -> Kernel:
    return quantize.QUANTIZE if problem.columns is None else wgrad.QUANTIZE


KERNELS = {
    Gemm: Kernel(lambda each: _gemm(each).run(each), lambda each: _gemm(each).unsupported(each)),
    Moe: Kernel(lambda each: _moe(each).run(each), lambda each: _moe(each).unsupported(each)),
    Quantize: Kernel(
        lambda each: _quantize(each).run(each), lambda each: _quantize(each).unsupported(each)
    ),
    Router: router.ROUTER,
}
FOREACH = ptr_array.FOREACH
