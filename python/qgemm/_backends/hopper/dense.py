"""W8A8 GEMMs, and those with 2:4 weights."""

import torch

from qgemm._backends.hopper import layouts, native
from qgemm._core.checks import FLOATS
from qgemm._core.epilogue import Epilogue
from qgemm._core.formats import E5M2
from qgemm._core.problems import Gemm, Kernel
from qgemm._core.sizes import ALIGNMENT


def epilogue_obstacle(epilogue: Epilogue) -> str | None:
    if epilogue.alpha != 1 or epilogue.beta != 1:
        return "the native W8A8 kernels take no alpha and no beta"
    return native.lacks(epilogue.activation, False)


def _unsupported(problem: Gemm) -> str | None:
    return epilogue_obstacle(problem.epilogue)


def _run(problem: Gemm) -> None:
    out, a, b, epilogue, _, fast_accum = problem
    codes, scales = (a.data, b.data), (a.scales, b.scales)
    if not a.k:  # TMA cannot describe an empty axis, and one column of zeros sums the same
        codes = a.data.new_zeros(len(a.data), 1), b.data.new_zeros(len(b.data), 1)
        if a.format.block is not None:
            scales = (out.new_ones(1, dtype=torch.float32),) * 2
    rest = *scales, epilogue.bias, epilogue.column_sums, a.zero_points, epilogue.activation
    name, row_bias, residual = "scaled_mm", epilogue.row_bias, epilogue.residual
    extras: tuple = ()
    if row_bias is not None or residual is not None or out.dtype not in FLOATS:
        residual = None if residual is None else layouts.readable(residual)
        name, extras = "extended_mm", (row_bias, residual, epilogue.out_scale)
    # The op looks at the layouts sooner than Python could, and declines those that need a copy.
    if native.launch(name, out, *codes, *rest, fast_accum, *extras):
        return
    target = layouts.writable(out)
    _insist(name, target, *map(layouts.for_tma, codes), *rest, fast_accum, *extras)
    if target is not out:
        out.copy_(target)


def _sparse_unsupported(problem: Gemm) -> str | None:
    if E5M2 in (problem.a.format.element, problem.b.format.element) or not problem.a.k:
        return "the native sparse kernels take neither E5M2 nor K = 0"
    return None


def _run_sparse(problem: Gemm) -> None:
    out, a, b, epilogue, _, _ = problem
    target, meta = layouts.writable(out), b.meta
    assert meta is not None
    if not meta.is_contiguous() or meta.data_ptr() % ALIGNMENT:
        meta = meta.clone(memory_format=torch.contiguous_format)
    codes = layouts.for_tma(a.data), layouts.for_tma(b.data)
    _insist("sparse_mm", target, *codes, meta, a.scales, b.scales, epilogue.bias)
    if target is not out:
        out.copy_(target)


def _insist(name: str, *arguments: object) -> None:
    if not native.launch(name, *arguments):
        raise RuntimeError(f"The native {name} declined tensors in the layout that it asks for.")


GEMM = Kernel(_run, _unsupported)
SPARSE_GEMM = Kernel(_run_sparse, _sparse_unsupported)
