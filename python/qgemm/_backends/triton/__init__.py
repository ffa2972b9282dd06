"""The Triton backend, for accelerators other than Hopper. Importing it imports Triton."""

from qgemm._backends.triton.gemm import addmm
from qgemm._backends.triton.gemm import launcher as _gemm
from qgemm._backends.triton.moe import layer, router, routing
from qgemm._backends.triton.quantize import launcher as _quantize
from qgemm._backends.triton.reduce import launcher as _reduce
from qgemm._backends.triton.runtime.launch import INTERPRETED
from qgemm._core.problems import Addmm, Gemm, Kernel, Moe, Quantize, Reduce, Route, Router

__all__ = ["INTERPRETED", "KERNELS"]

KERNELS = {
    Gemm: Kernel(_gemm.gemm, _gemm.unsupported),
    Addmm: Kernel(lambda problem: addmm.run(*problem)),
    Quantize: Kernel(_quantize.quantize, _quantize.unsupported),
    Moe: Kernel(layer.moe, layer.unsupported),
    Route: Kernel(routing.route),
    Router: Kernel(router.run, router.unsupported),
    Reduce: Kernel(_reduce.reduce),
}
