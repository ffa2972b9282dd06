"""Launches `addmm`: by descriptors where the device and the layouts allow, or else by pointers."""

import functools
import os
from typing import Any

import torch
from torch import Tensor

from qgemm._backends.triton.gemm import addmm_tilings
from qgemm._backends.triton.gemm.addmm_kernels import addmm_by_descriptors, addmm_by_pointers
from qgemm._backends.triton.gemm.addmm_tilings import Tiling
from qgemm._backends.triton.runtime import autotune, sqmma, traits
from qgemm._backends.triton.runtime.launch import descriptor, has_aligned_rows, power_of_two
from qgemm._core import invariance
from qgemm._core.problems import Gemm
from qgemm._core.sizes import ALIGNMENT, ceil_div


def takes(problem: Gemm) -> bool:
    """Whether it is alpha * A @ B.T + beta * residual, of plain operands in the output's dtype."""
    out, a, b, epilogue, groups, _ = problem
    if epilogue.residual is None or groups.kind != "dense" or a.scales is not None:
        return False
    bare = epilogue.bias is None and epilogue.activation is None
    return bare and a.format is b.format and a.format.dtype == out.dtype


def run(problem: Gemm) -> None:
    out, a, b, epilogue = problem[:4]
    bias, mat1, mat2 = epilogue.residual, a.data, b.data.t()
    assert bias is not None
    if out.stride(0) == 1 and out.stride(1) != 1 and len(out) > 1:
        out, bias, mat1, mat2 = out.t(), bias.t(), mat2.t(), mat1.t()
    (m, k), n = mat1.shape, mat2.shape[1]
    device = traits.of(out.device)
    described = device.descriptors and k > 0 and _can_describe(out, mat1, mat2)
    bias_strides = [bias.stride(axis) or None if bias.shape[axis] > 1 else None for axis in (0, 1)]
    launch = functools.partial(
        _by_descriptors if described else _by_pointers,
        *((bias, *bias_strides), mat1, mat2, epilogue.beta, epilogue.alpha),
    )
    bias_bytes = 0 if None in bias_strides else 2 if _is_tidy(bias) else 4
    tilings = addmm_tilings.candidates(device, out.itemsize, described, bias_bytes)
    tiling = None
    if os.environ.get("QGEMM_AUTOTUNE") == "1" and not invariance.is_on():
        bucket = power_of_two(m)
        layouts = (*_layout(mat1), *_layout(mat2.t()), _precision(mat1))
        key = ("addmm", str(out.dtype), bucket, n, k, described, bias_bytes, *layouts)
        tiling = autotune.best(key, tilings, launch, out)
    launch(
        out,
        tiling or addmm_tilings.likely_best(tilings, invariance.planned(m), n, device.processors),
    )


def _can_describe(out: Tensor, mat1: Tensor, mat2: Tensor) -> bool:
    # A store of whole 16-byte units cannot touch what lies beside a slice of columns.
    if out.itemsize != 2 or out.shape[1] % 8 or not has_aligned_rows(out):
        return False
    return all(has_aligned_rows(each, int(each.stride(1) == 1)) for each in (mat1, mat2))


def _is_tidy(bias: Tensor) -> bool:
    """Whether Triton sees that it can load a matrix in wide runs, and so move it in 16 bits."""
    down, right = bias.stride()
    return (bias.itemsize, right) == (2, 1) and (bias.data_ptr() | down | bias.shape[1]) % 16 == 0


def _describe(matrix: Tensor, rows: int, columns: int) -> Any:
    """A descriptor of `matrix`, or of its transpose if that is the row-major one."""
    return descriptor(matrix, rows, columns, transposed=matrix.stride(1) != 1)


def _by_descriptors(
    bias: tuple[Any, ...],
    mat1: Tensor,
    mat2: Tensor,
    beta: float,
    alpha: float,
    out: Tensor,
    tiling: Tiling,
) -> None:
    m, n = out.shape
    down, across = ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)
    programs = min(down * across, traits.of(out.device).processors)
    sqmma.launch(
        True,
        addmm_by_descriptors,
        programs,
        *bias,
        _describe(out, tiling.rows, tiling.stored_columns),
        _describe(mat1, tiling.rows, tiling.step),
        _describe(mat2, tiling.step, tiling.columns),
        *(beta, alpha, m, n, down, across, ceil_div(len(mat2), tiling.step), programs),
        A_TRANSPOSED=mat1.stride(1) != 1,
        B_TRANSPOSED=mat2.stride(1) != 1,
        HALVES=tiling.stored_columns < tiling.columns,
        **_constants(tiling),
    )


def _by_pointers(
    bias: tuple[Any, ...],
    mat1: Tensor,
    mat2: Tensor,
    beta: float,
    alpha: float,
    out: Tensor,
    tiling: Tiling,
) -> None:
    (m, k), n = mat1.shape, mat2.shape[1]
    down, across = ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)
    (a_along, a_grain), (b_along, b_grain) = _layout(mat1), _layout(mat2.t())
    sqmma.launch(
        out.itemsize == 2,
        addmm_by_pointers,
        down * across,
        *(*bias, out, *out.stride(), mat1, *mat1.stride(), mat2, *mat2.stride(), k),
        *(beta, alpha, m, n, down, across, ceil_div(k, tiling.step)),
        A_ALONG=a_along,
        A_GRAIN=a_grain,
        B_ALONG=b_along,
        B_GRAIN=b_grain,
        PRECISION=_precision(mat1),
        **_constants(tiling),
    )


def _constants(tiling: Tiling) -> dict[str, int]:
    names = ("ROWS", "COLUMNS", "STEP", "num_warps", "num_stages")
    return dict(zip(names, tiling[:5], strict=True))


def _layout(matrix: Tensor) -> tuple[str | None, int]:
    """The contiguous axis of `matrix` [size, K], and the elements that one load of it may take."""
    widest = ALIGNMENT // matrix.itemsize
    for along, axis in (("inner", 1), ("outer", 0)):
        if matrix.stride(axis) == 1:
            return along, 1 if (matrix.shape[axis] | matrix.stride(1 - axis)) % widest else widest
    return None, 1


def _precision(matrix: Tensor) -> str | None:
    """None is the target's default: TF32 where it has that."""
    exact = matrix.itemsize == 4 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "ieee" if exact else None
