"""The reference backend: plain PyTorch, for the CPU and for any device without kernels."""

from qgemm._backends.reference import gemm, moe, quantize, reduce, route
from qgemm._core.problems import Gemm, Kernel, Moe, Quantize, Reduce, Route

KERNELS = {
    Gemm: Kernel(gemm.gemm),
    Quantize: Kernel(quantize.quantize),
    Moe: Kernel(moe.moe),
    Route: Kernel(route.route),
    Reduce: Kernel(reduce.reduce),
}
