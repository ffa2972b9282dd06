"""Launches `addmm`: by descriptors where the device and the layouts allow, or else by pointers."""

import functools
import os
from typing import Any

import torch
from torch import Tensor

from qgemm._backends.triton import formats
from qgemm._backends.triton.gemm import addmm_tilings
from qgemm._backends.triton.gemm.addmm_kernels import addmm_by_descriptors, addmm_by_pointers
from qgemm._backends.triton.gemm.addmm_tilings import Tiling
from qgemm._backends.triton.runtime import autotune, dependent_launch, sqmma, traits
from qgemm._backends.triton.runtime.launch import descriptor, has_aligned_rows, power_of_two
from qgemm._core import invariance
from qgemm._core.epilogue import Epilogue
from qgemm._core.formats import UNSCALED
from qgemm._core.problems import Gemm
from qgemm._core.sizes import ALIGNMENT, aligned, ceil_div


def takes(problem: Gemm) -> bool:
    """Whether it is alpha * A @ B.T + beta * residual, of plain operands in the output's dtype."""
    out, a, b, epilogue, groups, _ = problem
    if epilogue.residual is None or groups.kind != "dense" or a.format.granularity is not None:
        return False
    bare = epilogue.bias is None and epilogue.activation is None
    return bare and a.format is b.format and a.format.dtype == out.dtype


def run(problem: Gemm, kernel: str | None = None) -> None:
    out, a, b, epilogue = problem.out, problem.a, problem.b, problem.epilogue
    bias, mat1, mat2 = epilogue.residual, a.data, b.data.t()
    assert bias is not None
    if out.stride(0) == 1 and out.stride(1) != 1 and len(out) > 1:
        out, bias, mat1, mat2 = out.t(), bias.t(), mat2.t(), mat1.t()
    device = traits.of(out.device)
    if kernel == "descriptors" and not device.descriptors:
        raise ValueError(
            f"kernel is 'descriptors', but Triton has no tensor descriptors on {out.device}. It "
            "must be 'pointers' or None."
        )
    if kernel == "pointers" or not (device.descriptors and a.k):
        _run(out, bias, mat1, mat2, epilogue, False)
    elif kernel is None:
        fits = mat1.itemsize < 4 and _can_store(out) and _can_load(mat1) and _can_load(mat2)
        _run(out, bias, mat1, mat2, epilogue, fits)
    else:
        target = out if _can_store(out) else _with_aligned_rows(out)
        mat1 = mat1 if _can_load(mat1) else _with_aligned_rows(mat1).copy_(mat1)
        mat2 = mat2 if _can_load(mat2) else _with_aligned_rows(mat2.t()).copy_(mat2.t()).t()
        _run(target, bias, mat1, mat2, epilogue, True)
        if target is not out:
            out.copy_(target)


def _run(
    out: Tensor, bias: Tensor, mat1: Tensor, mat2: Tensor, epilogue: Epilogue, described: bool
) -> None:
    (m, k), n, device = mat1.shape, mat2.shape[1], traits.of(out.device)
    dtypes = "/".join(dict.fromkeys(str(each.dtype) for each in (mat1, mat2, out)))
    # The tensor cores read FP8 only along K.
    decoded = mat1.itemsize == 1 and not (device.fp8 and mat1.stride(1) == mat2.stride(0) == 1)
    types = {
        "A_DECODER": formats.decoder(UNSCALED[mat1.dtype], formats.FLOAT16) if decoded else None,
        "B_DECODER": formats.decoder(UNSCALED[mat2.dtype], formats.FLOAT16) if decoded else None,
        "PRECISION": _precision(mat1),
        "FRACTION_BITS": UNSCALED[out.dtype].element.fraction_bits,
        **dependent_launch.options(device),
    }
    out = formats.loadable(out, False)
    mat1, mat2 = formats.loadable(mat1, device.fp8), formats.loadable(mat2, device.fp8)
    bias_strides = [bias.stride(axis) or None if bias.shape[axis] > 1 else None for axis in (0, 1)]
    bias_bytes = 0 if None in bias_strides else 2 if _is_tidy(bias) else 4
    tilings = addmm_tilings.candidates(
        device, mat1.itemsize, described, bias_bytes, out.itemsize, decoded
    )

    def multiply(out: Tensor, bias: Tensor, mat1: Tensor) -> None:
        launch = functools.partial(
            _by_descriptors if described else _by_pointers,
            *((bias, *bias_strides), mat1, mat2, epilogue.beta, epilogue.alpha, types),
        )
        tiling, rows = None, invariance.planned(len(out))
        if os.environ.get("QGEMM_AUTOTUNE") == "1" and not invariance.is_on():
            layouts = (*_layout(mat1), *_layout(mat2.t()), _precision(mat1))
            key = ("addmm", dtypes, power_of_two(rows), n, k, described, bias_bytes, *layouts)
            tiling = autotune.best(key, tilings, launch, out)
        launch(out, tiling or addmm_tilings.likely_best(tilings, rows, n, device.processors))

    cut = addmm_tilings.first_rows(tilings, m, n, k, device.processors)
    if cut == m or invariance.is_on():
        multiply(out, bias, mat1)
    else:
        for part in (slice(cut), slice(cut, m)):
            multiply(out[part], bias.expand(m, -1)[part], mat1[part])


def _can_store(out: Tensor) -> bool:
    # A store of whole 16-byte units cannot touch what lies beside a slice of columns.
    return out.shape[1] * out.itemsize % ALIGNMENT == 0 and has_aligned_rows(out)


def _can_load(matrix: Tensor) -> bool:
    return has_aligned_rows(matrix, int(matrix.stride(1) == 1))


def _with_aligned_rows(like: Tensor) -> Tensor:
    rows, columns = like.shape
    return like.new_empty(rows, aligned(columns, like.itemsize))[:, :columns]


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
    types: dict[str, Any],
    out: Tensor,
    tiling: Tiling,
) -> None:
    m, n = out.shape
    down, across = ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)
    programs = min(down * across, traits.of(out.device).processors)
    sqmma.launch(
        mat1.itemsize < 4,
        addmm_by_descriptors,
        programs,
        *bias,
        _describe(out, tiling.rows, tiling.stored_columns),
        _describe(mat1, tiling.rows, tiling.step),
        _describe(mat2, tiling.step, tiling.columns),
        *(beta, alpha, m, n, down, across, ceil_div(len(mat2), tiling.step), programs),
        A_TRANSPOSED=mat1.stride(1) != 1,
        B_TRANSPOSED=mat2.stride(1) != 1,
        WIDTH=tiling.stored_columns,
        **types,
        **_constants(tiling),
    )


def _by_pointers(
    bias: tuple[Any, ...],
    mat1: Tensor,
    mat2: Tensor,
    beta: float,
    alpha: float,
    types: dict[str, Any],
    out: Tensor,
    tiling: Tiling,
) -> None:
    (m, k), n = mat1.shape, mat2.shape[1]
    down, across = ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)
    (a_along, a_grain), (b_along, b_grain) = _layout(mat1), _layout(mat2.t())
    sqmma.launch(
        mat1.itemsize < 4,
        addmm_by_pointers,
        down * across,
        *(*bias, out, *out.stride(), mat1, *mat1.stride(), mat2, *mat2.stride(), k),
        *(beta, alpha, m, n, down, across, ceil_div(k, tiling.step)),
        A_ALONG=a_along,
        A_GRAIN=a_grain,
        B_ALONG=b_along,
        B_GRAIN=b_grain,
        **types,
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
