"""The reference backend: plain PyTorch, for the CPU and for any device without kernels."""

from qgemm._backends.reference import addmm, gemm, moe, quantize, reduce, route, router
from qgemm._core.problems import Addmm, Gemm, Kernel, Moe, Quantize, Reduce, Route, Router

KERNELS = {
    Gemm: Kernel(gemm.gemm),
    Addmm: Kernel(addmm.addmm),
    Quantize: Kernel(quantize.quantize),
    Moe: Kernel(moe.moe),
    Route: Kernel(route.route),
    Router: Kernel(router.router),
    Reduce: Kernel(reduce.reduce),
}
